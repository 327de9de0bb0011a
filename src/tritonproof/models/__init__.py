"""Find and load the torch model that a spec names. docs/models.md describes the rules."""
