"""A spec holds the settings of a run. It is validated once, and then frozen."""

from tritonproof.spec.fields import DataSpec, Spec
from tritonproof.spec.limits import Limits
from tritonproof.spec.servers import ServerSpec

__all__ = ["DataSpec", "Limits", "ServerSpec", "Spec"]
