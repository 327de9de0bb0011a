"""Validation of models that generate text. docs/generation.md has the method."""
