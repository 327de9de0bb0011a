"""Tiny models, deployments of them, planted faults, and stand-ins."""
