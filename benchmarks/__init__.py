"""Measurements. Run one as `.venv/bin/python -m benchmarks.NAME` from the project's root."""
