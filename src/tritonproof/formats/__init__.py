"""Run a served model's files in process, and look inside them. `version.py` lists the kinds."""
