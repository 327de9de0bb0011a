"""The pytest front. docs/pytest.md is its manual.

pytest loads `plugin` into every project, so that module imports nothing heavy until it is used.
"""
