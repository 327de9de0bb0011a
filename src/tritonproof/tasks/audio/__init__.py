"""Tasks whose models listen to sound."""
