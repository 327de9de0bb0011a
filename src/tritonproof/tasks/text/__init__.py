"""Tasks whose models read text as token ids."""
