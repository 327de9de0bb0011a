"""Find the constants that a graph holds its inputs, or their sizes, against."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.constants.folding import as_number
from tritonproof.constants.privacy import may_be_sent
from tritonproof.core.constants import Constant, Rank, Use

# A larger tensor holds weights.
MOST_VALUES = 64
_MOST_THRESHOLDS = 24
# ONNX's names, and then those that only OpenVINO has.
_COMPARING = {
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Clip", "Min", "Max", "Mod"),
    *("NotEqual", "GreaterEqual", "LessEqual", "Minimum", "Maximum", "FloorMod"),
}
_CUTTING = {"Slice", "StridedSlice"}
_MEASURING = {"Shape", "Size", "ShapeOf"}
# Past these, a value is no longer one that a request holds.
_MIXING = {"MatMul", "Gemm", "Conv", "MatMulInteger", "ConvInteger", "LSTM", "GRU", "Convolution"}


@dataclass(frozen=True)
class Operation:
    """One node of a graph, in any format."""

    kind: str
    inputs: Sequence[str]
    outputs: Sequence[str]


def compared_constants(
    operations: Iterable[Operation],
    inputs: Iterable[str],
    small_tensor: Callable[[str], Sequence[Any]],
    label: str,
) -> Iterator[Constant]:
    """Follow the inputs through operations in their order. `small_tensor` gives stored values."""
    uses: dict[str, Use] = dict.fromkeys(inputs, "value")
    passed_on: dict[str, str] = {}
    for operation in operations:
        kind = operation.kind
        given = [uses[name] for name in operation.inputs if name in uses]
        use: Use | None = None
        if kind in _MEASURING:
            use = "size"
        elif (
            kind in ("Cast", "CastLike", "Convert", "Identity", "Reshape", "Unsqueeze")
            and not given
        ):
            first = operation.inputs[0]
            passed_on |= dict.fromkeys(operation.outputs, passed_on.get(first, first))
        elif given and kind not in _MIXING and (kind != "Gather" or operation.inputs[0] in uses):
            use = "value" if "value" in given else "size"
        if use:
            uses |= dict.fromkeys(operation.outputs, use)
        if use and kind in _COMPARING | _CUTTING:
            is_cut = kind in _CUTTING
            for name in operation.inputs[1:3] if is_cut else operation.inputs:
                values = small_tensor(passed_on.get(name, name))
                yield from listed(values, label, Rank.DECIDING, "size" if is_cut else use)


def listed(values: Iterable[Any], label: str, rank: Rank, use: Use) -> Iterator[Constant]:
    """Yield those of some stored values that can be sent."""
    for value in list(values)[:MOST_VALUES]:
        if isinstance(value, bytes | str):
            text = value.decode(errors="ignore") if isinstance(value, bytes) else value
            if may_be_sent(text):
                yield Constant(text, label, None, rank)
        elif (number := as_number(value)) is not None:
            yield Constant(abs(number) if use == "size" else number, label, None, rank, use)


def tree_thresholds(thresholds: Iterable[float], label: str) -> Iterator[Constant]:
    """Yield the commonest round thresholds, which a cell can equal, so that < is not <=."""
    values = np.fromiter(thresholds, float)
    with np.errstate(over="ignore"):
        distinct, counts = np.unique(
            values[values.astype(np.float16) == values], return_counts=True
        )
    commonest = distinct[np.argsort(-counts, kind="stable")][:_MOST_THRESHOLDS]
    return listed(commonest.tolist(), label, Rank.LISTED, "value")
