"""The pytest plugin, whose manual is docs/pytest.md.

pytest loads `plugin` into every project, so that module imports nothing heavy until it is used.
"""
