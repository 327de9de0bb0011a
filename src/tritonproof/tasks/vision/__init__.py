"""Tasks whose models read images."""
