"""What each command does, step by step. api.py is the thin public face of these."""
