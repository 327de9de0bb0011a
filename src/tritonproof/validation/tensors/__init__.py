"""Validation of models that take and give tensors. docs/validation.md has the method."""
