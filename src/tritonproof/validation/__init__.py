"""Probes, tolerances, checks, statistics and diagnosis. docs/validation.md has the method."""
