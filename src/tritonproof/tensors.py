"""Named arrays, and the descriptions of a model's tensors that every layer shares."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]

DYNAMIC = -1
# A tensor between two stages is named for the torch module that it leaves, or enters.
AFTER = "after."
BEFORE = "before."
ALTERNATIVES_SUFFIX = " (near ties)"
# A request's parameters travel among its inputs under this name, as the same JSON in every row.
PARAMETERS = "(parameters)"

_SHOWN_VALUES = 6
_SHOWN_CHARACTERS = 60
_NUMPY_TYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "INT8": np.int8,
    "INT16": np.int16,
    "INT32": np.int32,
    "INT64": np.int64,
    "UINT8": np.uint8,
    "UINT16": np.uint16,
    "UINT32": np.uint32,
    "UINT64": np.uint64,
    "FP16": np.float16,
    "FP32": np.float32,
    "FP64": np.float64,
    "BYTES": np.str_,
}
FLOAT_TYPES = ("FP16", "BF16", "FP32", "FP64")
NUMBER_TYPES = frozenset({*_NUMPY_TYPES, *FLOAT_TYPES} - {"BYTES"})


def numpy_type(datatype: str) -> Any:
    """Return the NumPy type for one of Triton's types. BF16 gives float32, as NumPy lacks it."""
    return np.float32 if datatype == "BF16" else _NUMPY_TYPES[datatype]


def is_text(array: Array) -> bool:
    """Say whether an array is what Triton calls BYTES: Unicode strings, or `bytes` objects."""
    return array.dtype.kind in "UO"


def datatype_of(array: Array) -> str:
    """Return Triton's name for an array's type."""
    if is_text(array):
        return "BYTES"
    return next(name for name, own in _NUMPY_TYPES.items() if array.dtype == own)


def strings(items: Sequence[str | bytes], shape: tuple[int, ...] = (-1,)) -> Array:
    """Return an array of Unicode strings if that loses nothing, and else one of `bytes` objects."""
    encoded = [item.encode() if isinstance(item, str) else item for item in items]
    with suppress(UnicodeDecodeError):
        # NumPy drops the zeros at the end of a string.
        if not any(item.endswith(b"\0") for item in encoded):
            return np.array([item.decode() for item in encoded], np.str_).reshape(shape)
    return np.array(encoded, object).reshape(shape)


def bytes_of(array: Array) -> list[bytes]:
    """Return each string of an array as the bytes that Triton carries."""
    return [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]


def as_text(array: Array) -> Array:
    """Read `bytes` objects as UTF-8, with a mark for what is not. Other arrays stay as they are."""
    if array.dtype.kind != "O":
        return array
    return np.reshape([item.decode(errors="replace") for item in bytes_of(array)], array.shape)


def storable(array: Array) -> Array:
    """Return an array that can be hashed, and saved with no pickle. `restored` undoes this."""
    if array.dtype.kind != "O":
        return array
    items = bytes_of(array)
    layout = [("size", "<i8"), ("content", f"S{max(map(len, items), default=0) or 1}")]
    return np.array([(len(item), item) for item in items], layout).reshape(array.shape)


def restored(array: Array) -> Array:
    """Return the array that `storable` was given."""
    if array.dtype.names != ("size", "content"):
        return array
    items = [content.ljust(size, b"\0") for size, content in array.ravel().tolist()]
    return np.array(items, object).reshape(array.shape)


def alternatives_of(output: str) -> str:
    """Return the name under which a reference lists other right values of a text output."""
    return f"{output}{ALTERNATIVES_SUFFIX}"


def alternatives_in(arrays: Arrays, outputs: Iterable[str]) -> Arrays:
    """Return the lists of other right values that the arrays hold for those outputs."""
    return {name: arrays[name] for name in map(alternatives_of, outputs) if name in arrays}


def joined(batches: Sequence[Arrays]) -> Arrays:
    """Return the rows of all the batches as one. Their other sizes must be equal."""
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def stacked_padded(arrays: Sequence[Array], text: str = "null") -> Array:
    """Stack arrays of unlike shapes, each filled up at its ends with zeros or with that text."""
    if not arrays[0].ndim:
        return np.array(arrays)
    shape = np.max([array.shape for array in arrays], axis=0)
    # Beside padding, a table of near-ties allows anything.
    fill = np.array(text) if arrays[0].dtype.kind == "U" else np.zeros((), arrays[0].dtype)
    padded = np.full((len(arrays), *shape), fill, np.result_type(fill, *arrays))
    for row, array in zip(padded, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return padded


def row_count(arrays: Arrays) -> int:
    """Return the size of the batch axis, which all the arrays share."""
    return len(next(iter(arrays.values())))


def request_bytes(request: object) -> int:
    """Return the size of a request's arrays. One that is a prompt counts as nothing."""
    arrays = request.values() if isinstance(request, dict) else ()
    return sum(sum(map(len, a.flat)) if a.dtype.kind == "O" else a.nbytes for a in arrays)


def with_parameters(inputs: Arrays, parameters: Mapping[str, Any]) -> Arrays:
    """Return the request with these parameters in place of its own."""
    tensors, _ = split_parameters(inputs)
    column = np.full(row_count(tensors), json.dumps(parameters, sort_keys=True))
    return tensors | {PARAMETERS: column} if parameters else tensors


def parameters_in(inputs: Arrays) -> Arrays:
    """Return the one array that holds a request's parameters, or none."""
    return {name: array for name, array in inputs.items() if name == PARAMETERS}


def split_parameters(inputs: Arrays) -> tuple[Arrays, dict[str, Any]]:
    """Return a request's tensors, and its parameters."""
    tensors = {name: array for name, array in inputs.items() if name != PARAMETERS}
    return tensors, json.loads(inputs[PARAMETERS].flat[0]) if PARAMETERS in inputs else {}


def batch_kind(arrays: Arrays) -> tuple[Any, ...]:
    """Return what rows must share to be in one request: their shapes and their parameters."""
    shapes = tuple((name, array.shape) for name, array in arrays.items())
    return shapes, *(str(array.flat[0]) for array in parameters_in(arrays).values())


def take_rows(arrays: Arrays, rows: list[int]) -> Arrays:
    """Return the given rows of every array, in the given order."""
    return {name: array[rows] for name, array in arrays.items()}


@dataclass(frozen=True)
class TensorInfo:
    """The name, Triton type and shape of one input or output. `shape` includes the batch axis."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    optional: bool = False
    # What an output was found to hold, such as "probabilities", or how an input is prepared.
    reading: str | None = None

    def admits(self, shape: Sequence[int]) -> bool:
        """Say whether an array of that shape is what this declares."""
        sizes = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(own in (DYNAMIC, size) for own, size in sizes)


@dataclass(frozen=True)
class Signature:
    """The inputs and outputs of a model. `max_batch_size` is 0 if Triton does not batch it."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    max_batch_size: int = 0
    # Whether each row is a whole sequence, with its steps on the second axis.
    has_steps: bool = False
    # For a detector: what each output that lists boxes was found to hold, such as "xyxy+score".
    box_readings: tuple[tuple[str, str], ...] = ()
    # The fields of its answers in JSON that are no part of a box.
    unread_fields: tuple[str, ...] = ()


@dataclass(frozen=True)
class Capacity:
    """The batch sizes and lengths that a deployment accepts.

    With `fixed_rows`, every request must have exactly `max_rows` rows.
    """

    max_rows: int
    fixed_rows: bool = False
    fixed_length: int | None = None
    # Inputs that the reference takes and the deployment does not.
    absent: frozenset[str] = frozenset()

    def within(self, max_rows: int | None) -> "Capacity":
        """Return this capacity with at most `max_rows` rows, unless its batch size is fixed."""
        limited = max_rows and not self.fixed_rows
        return replace(self, max_rows=min(self.max_rows, max_rows or 0)) if limited else self

    def rows_for(self, wanted: int) -> int:
        """Return the batch size nearest to `wanted` that the deployment accepts."""
        return self.max_rows if self.fixed_rows else min(wanted, self.max_rows)

    def fill(self, arrays: Arrays) -> Arrays:
        """Repeat rows up to a fixed batch size, so that both sides get the same batch."""
        if not self.fixed_rows:
            return arrays
        rows = row_count(arrays)
        return take_rows(arrays, [row % rows for row in range(self.max_rows)])

    def batches(self, arrays: Arrays, wanted: int) -> list[Arrays]:
        """Cut any number of rows into requests of about `wanted` rows."""
        size = self.rows_for(wanted)
        rows = list(range(row_count(arrays)))
        return [self.fill(take_rows(arrays, rows[at : at + size])) for at in rows[::size]]


def describe_array(array: Array) -> str:
    """Return a small array's values, or a large one's shape and how it starts."""
    items = array.ravel()[: _SHOWN_VALUES + 1].tolist()
    shown = ", ".join(map(_describe_value, items[:_SHOWN_VALUES]))
    if array.size == 1:
        return shown
    return f"{list(array.shape)} ({shown}{', …' if items[_SHOWN_VALUES:] else ''})"


def _describe_value(value: Any) -> str:
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, str) and len(value) > _SHOWN_CHARACTERS:
        return f"{value[:_SHOWN_CHARACTERS]!r}… of {len(value):,} characters"
    return f"{value:.4g}" if isinstance(value, float) else repr(value)
