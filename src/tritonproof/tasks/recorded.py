"""Send recorded requests as they are, in the place of a task's own examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np

from tritonproof.core.binding import Binding
from tritonproof.data.recordings.requests import RecordedRequest, Tensors
from tritonproof.data.recordings.store import Recording
from tritonproof.tasks.codec import CodecWrapper, EncodedRow, stacked
from tritonproof.tensors import (
    ALTERNATIVES_SUFFIX,
    Array,
    Arrays,
    TensorInfo,
    as_text,
    bytes_of,
    is_text,
    row_count,
)

_SAMPLED_VALUES = 512


@dataclass(frozen=True, slots=True)
class Outputs:
    """The prediction of a model whose task is unknown: its outputs in words, and some values."""

    text: str
    values: list[Array]

    def __str__(self) -> str:
        return self.text

    @classmethod
    def of(cls, outputs: Arrays, exact: bool = False) -> "Outputs":
        """Sum one example's outputs up. With `exact`, the words cover strings and integers too."""
        own = {n: np.asarray(a) for n, a in outputs.items() if not n.endswith(ALTERNATIVES_SUFFIX)}
        words = (
            f"{name} {_contents(a) if exact and a.dtype.kind != 'f' else list(a.shape)}"
            for name, a in own.items()
        )
        # A sample, so that memory does not grow with the data's tensors.
        numbers = (np.ravel(a)[:: a.size // _SAMPLED_VALUES + 1] for a in own.values())
        return cls(", ".join(words), [a.astype(np.float32) for a in numbers if not is_text(a)])


def _contents(array: Array) -> str:
    items = as_text(array).ravel().tolist() if is_text(array) else np.ravel(array * 1).tolist()
    whole = repr(items)
    if len(whole) <= 120 and array.dtype.kind != "O":
        return whole
    content = repr(bytes_of(array)) if is_text(array) else whole
    return f"{whole:.100}... ({sha256(content.encode()).hexdigest():.16})"


def closeness(ours: Sequence[Outputs], theirs: Sequence[Outputs]) -> dict[str, list[float]]:
    """Return, for each pair, 1 minus the relative error of its worst output."""

    def of_values(one: Array, other: Array) -> float:
        if one.shape != other.shape:
            return 0.0
        # An infinity that both sides give is no error.
        one, other = (np.where(np.isinf(one) & (one == other), 0, side) for side in (one, other))
        error = np.linalg.norm(one - other) / max(float(np.linalg.norm(one)), 1e-30)
        return float(np.nan_to_num(1 - error).clip(0))

    def of_pair(one: Outputs, other: Outputs) -> float:
        worst = min(map(of_values, one.values, other.values), default=1.0)
        return worst if one.text == other.text else 0.0

    return {"closeness": [of_pair(*pair) for pair in zip(ours, theirs, strict=True)]}


def is_recorded(examples: Sequence[object]) -> bool:
    """Say whether the examples are recorded requests."""
    return bool(examples) and isinstance(examples[0], RecordedRequest)


def recorded_arrays(example: RecordedRequest, binding: Binding) -> Arrays:
    """Return a recorded request as a batch in the task's names."""
    signature = binding.signature
    if example.is_sequence:
        raise example.mistake("this is a sequence, and the deployment takes single requests.")
    arrays = decoded(example, example.steps[0], signature.inputs, binding)
    if 0 < signature.max_batch_size < row_count(arrays):
        most = f"the deployment takes {signature.max_batch_size}"
        raise example.mistake(f"it has {row_count(arrays)} rows, and {most}. Mend or remove it.")
    return binding.recorded(arrays)


def decoded(
    example: RecordedRequest, tensors: Tensors, declared: Sequence[TensorInfo], binding: Binding
) -> Arrays:
    """Decode a step's tensors, which may be under either side of the name map."""
    known = {info.name for info in declared}
    names = {ours: info.name for ours, info in binding.inputs.items()}
    named = {name if name in known else names.get(name, name): t for name, t in tensors.items()}
    return example.arrays(named, declared, bool(binding.signature.max_batch_size))


@dataclass
class RecordedCodec(CodecWrapper):
    """Takes its examples from a recording, and its probes from the task's codec."""

    binding: Binding
    can_pad = False

    def encode(self, examples: Sequence[RecordedRequest]) -> list[EncodedRow]:
        batches = (self.completed(recorded_arrays(each, self.binding)) for each in examples)
        return rows_of(list(batches), examples, self)

    def collate(self, rows: Sequence[EncodedRow]) -> Arrays:
        return self.capacity.fill(stacked([row.arrays for row in rows]))

    def predict(self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]) -> Any:
        return Outputs.of(outputs[0], exact=True)


def rows_of(
    batches: Sequence[Arrays], examples: Sequence[RecordedRequest], codec: Any
) -> list[EncodedRow]:
    """Take each example's batch apart into rows."""
    rows = []
    for index, (example, batch) in enumerate(zip(examples, batches, strict=True)):
        if not row_count(batch):
            raise example.mistake("it has no rows. Remove it.")
        size = codec.traits(batch).length
        whole = row_count(batch) > 1
        for part in range(row_count(batch)):
            arrays = {name: array[part, ...] for name, array in batch.items()}
            rows.append(EncodedRow(index, size, arrays, part=part, whole_request=whole))
    return rows


def parameter_names(examples: Sequence[object]) -> frozenset[str]:
    """Name every parameter that a recorded request has."""
    return frozenset(examples.store.parameter_names if isinstance(examples, Recording) else ())
