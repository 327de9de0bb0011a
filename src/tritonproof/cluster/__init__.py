"""Run the data check on a Ray cluster. Ray is imported only once `--ray` is given.

docs/reference/fleet.md describes what runs where.
"""
