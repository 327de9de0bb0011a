"""Hold responses to what the config declares, and compare their values even if they break that."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tritonproof.core.as_deployed import with_declared_rank
from tritonproof.tensors import (
    DYNAMIC,
    FLOAT_TYPES,
    NUMBER_TYPES,
    Array,
    Arrays,
    Signature,
    TensorInfo,
    datatype_of,
    is_text,
)


def misdeclared(array: Array, info: TensorInfo) -> str | None:
    """Say how an output breaks its declaration, if it does."""
    datatype = datatype_of(array)
    # NumPy has no BF16, and a graph may leave an output's rank unsaid.
    has_type = datatype == info.datatype or (datatype, info.datatype) == ("FP32", "BF16")
    if has_type and (not info.shape or info.admits(array.shape)):
        return None
    declared = f"{info.datatype} {list(info.shape)}"
    return f"'{info.name}' is declared as {declared}, and comes as {datatype} {list(array.shape)}"


def as_declared(outputs: Arrays, signature: Signature) -> Arrays:
    """Give outputs their declared ranks and kinds of number, where that changes no value."""
    conformed = dict(outputs)
    for info in (info for info in signature.outputs if info.name in outputs):
        array = outputs[info.name]
        if info.shape and array.ndim != len(info.shape):
            array = _with_rank(array, info, signature.max_batch_size)
        if not is_text(array) and info.datatype in NUMBER_TYPES:
            is_float = info.datatype in FLOAT_TYPES
            if is_float and array.dtype.kind != "f":
                array = array.astype(np.float64)
            elif not is_float and array.dtype.kind == "f" and (array % 1 == 0).all():
                array = array.astype(np.int64)
        conformed[info.name] = array
    return conformed


def _with_rank(array: Array, info: TensorInfo, max_batch_size: int) -> Array:
    # The first axis is the rows, unless one row's values have come with no such axis.
    counts: list[int | None] = [None]
    if max_batch_size:
        counts = [*(n for n in array.shape[:1] if n <= max_batch_size), 1]
    for rows in counts:
        lifted = array[None] if rows == 1 and array.shape[:1] != (1,) else array
        form = with_declared_rank(lifted, info.shape, rows)
        if info.admits(form.shape):
            return form
    return array


def as_it_comes(signature: Signature, answer: Arrays) -> Signature:
    """Return the signature with the true form of each output that cannot have its declared one."""
    takes_one = not signature.max_batch_size and all(
        info.shape[:1] != (DYNAMIC,) for info in signature.inputs
    )

    def true_form(info: TensorInfo, array: Array) -> TensorInfo:
        if is_text(array) != (info.datatype == "BYTES"):
            info = replace(info, datatype=datatype_of(array))
        if not info.shape or info.admits(array.shape):
            return info
        lead = (1,) if takes_one and array.shape[:1] == (1,) else ()
        return replace(info, shape=(*lead, *[DYNAMIC] * (array.ndim - len(lead))))

    given = as_declared(answer, signature)
    outputs = (true_form(i, given[i.name]) if i.name in given else i for i in signature.outputs)
    return replace(signature, outputs=tuple(outputs))


@dataclass
class DeclarationLog:
    """Counts the responses that break a declaration, and keeps the first for each output."""

    outputs: Sequence[TensorInfo]
    responses: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    # What was wrong, and the request if it is known.
    firsts: dict[str, tuple[str, Arrays | None]] = field(default_factory=dict)

    def record(self, request: Arrays | None, outputs: Arrays) -> None:
        """Look at one response."""
        self.responses += 1
        for info in (info for info in self.outputs if info.name in outputs):
            if problem := misdeclared(outputs[info.name], info):
                self.counts[info.name] += 1
                self.firsts.setdefault(info.name, (problem, request))
