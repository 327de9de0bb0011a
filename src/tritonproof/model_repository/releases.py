"""What the ONNX Runtime in each of NVIDIA's Triton containers can load."""

import re
from dataclasses import dataclass

from tritonproof.errors import InputError

DEFAULT_RELEASE = "24.12"


@dataclass(frozen=True)
class Release:
    """A Triton container, with the newest ONNX files that its ONNX Runtime loads."""

    name: str
    onnxruntime: str
    max_opset: int
    max_ir_version: int


# The first container with each ONNX Runtime that raised a limit, from Triton's build.py.
_STEPS = (
    Release("23.03", "1.14", 18, 8),
    Release("23.05", "1.15", 19, 9),
    Release("24.03", "1.17", 20, 9),
    Release("24.05", "1.18", 21, 10),
    Release("25.03", "1.21", 22, 10),
    Release("25.08", "1.23", 23, 11),
    Release("26.02", "1.24", 25, 13),
)


def release(name: str) -> Release:
    """Look up a release, such as "24.10". One past the table gets the last known limits."""
    match = re.fullmatch(r"r?(\d\d\.(?:0[1-9]|1[0-2]))(?:-py3)?", name)
    if not match:
        raise InputError(f"'{name}' is not a Triton release. Write year.month, such as 24.10.")
    for step in reversed(_STEPS):
        if step.name <= match[1]:
            return Release(match[1], step.onnxruntime, step.max_opset, step.max_ir_version)
    raise InputError(
        f"Triton {name} cannot load opset 18, the oldest that torch exports. "
        f"Use {_STEPS[0].name} or later."
    )
