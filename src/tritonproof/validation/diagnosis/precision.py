"""Suggest the precision at which a deployment that failed as fp32 may be meant to run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tritonproof.model_repository.onnx_graph import read_facts
from tritonproof.validation.request_log import RequestLog
from tritonproof.validation.tolerances import Tolerances

if TYPE_CHECKING:
    from tritonproof.validation.tensors.session import TensorSession

# As a share of an output's magnitude.
_HALF_PRECISION_ERROR = 0.02


def precision_hints(
    session: "TensorSession", log: RequestLog, tolerances: Tolerances
) -> Iterator[str]:
    """Yield a hint for each sign that the deployment computes at a lower precision."""
    if not session.precision.is_full:
        return
    stored = read_facts(session.artifact.file.path).precision if session.artifact else "fp32"
    if stored != "fp32":
        yield f"The graph holds {stored} weights. If so meant, pass --precision {stored}."
    elif session.task.black_box and _are_small(log, tolerances):
        yield "The error is of the size that fp16 makes. If so meant, pass --precision fp16."
    if session.deployment.description["tf32"] != "off":
        yield "The server may be using TF32. If that is meant, pass --precision tf32."


def _are_small(log: RequestLog, tolerances: Tolerances) -> bool:
    table = log.tolerance_table(tolerances)
    errors = {part: row["largest_error"] for part, row in table.items() if row["largest_error"]}
    return bool(errors) and all(
        error <= _HALF_PRECISION_ERROR * tolerances.rounding[part].scale
        for part, error in errors.items()
    )
