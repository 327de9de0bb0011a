"""`check`."""

from tritonproof.workflows.validate import run_check

__all__ = ["run_check"]
