"""What a served model must equal. `judges.py` opens the one that a spec names."""
