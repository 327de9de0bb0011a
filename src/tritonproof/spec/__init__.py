"""What to export and how to judge it: validated once, then frozen."""

from tritonproof.spec.fields import DataSpec, Limits, Precision, ServerSpec, Spec

__all__ = ["DataSpec", "Limits", "Precision", "ServerSpec", "Spec"]
