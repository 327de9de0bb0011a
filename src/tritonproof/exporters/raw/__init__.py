"""Exports that take text or files. Only this package knows the scripts that they serve."""
