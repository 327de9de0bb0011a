"""The pytest plugin, whose manual is docs/reference/pytest.md.

pytest loads `plugin` into every project, so that module imports nothing heavy until it is used.
"""
