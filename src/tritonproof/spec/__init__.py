"""A spec holds the settings of a run. It is validated once, and then frozen."""

from tritonproof.spec.fields import DataSpec, Precision, ServerSpec, Spec
from tritonproof.spec.limits import Limits

__all__ = ["DataSpec", "Limits", "Precision", "ServerSpec", "Spec"]
