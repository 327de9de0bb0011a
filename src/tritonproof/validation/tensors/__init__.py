"""Validation of models that take and give tensors. docs/verdict.md has the method."""
