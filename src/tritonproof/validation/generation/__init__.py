"""Validation of models that generate text. docs/reference/generation.md has the method."""
