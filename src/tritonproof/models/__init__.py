"""Find and load the torch model that a spec names. docs/reference/models.md describes the rules."""
