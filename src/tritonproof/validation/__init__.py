"""Send inputs to a deployment and to a reference, and let checks compare the answers.

`run.py` is the place to start reading. docs/architecture.md describes the parts, and
docs/validation.md the method.
"""
