"""Probes, tolerances, checks, statistics and diagnosis. docs/validation.md has the method."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tritonproof.validation.target import ValidationTarget
    from tritonproof.validation.validator import Validator

# By the kind of task.
VALIDATORS = {
    "tensors": "tensor_validator:TensorValidator",
    "generation": "generation.validator:GenerationValidator",
    "code": "generation.code:CodeValidator",
}


def validator_for(subject: "ValidationTarget") -> type["Validator"]:
    module, _, name = VALIDATORS[subject.task.kind].partition(":")
    return getattr(import_module(f"{__name__}.{module}"), name)
