"""Probes that are one change to a plain request: a size, a value, a word or a pasted object."""
