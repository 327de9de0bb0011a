"""A recorded request, and how its tensors become the arrays that a deployment declares."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from tritonproof.data.records import PlainExample
from tritonproof.errors import InputError, TritonproofError, did_you_mean
from tritonproof.tensors import (
    DYNAMIC,
    FLOAT_TYPES,
    Array,
    Arrays,
    TensorInfo,
    numpy_type,
    storable,
    strings,
)
from tritonproof.triton.config_fields import fits
from tritonproof.triton.wire import unpack_values

# perf_analyzer reads these as if they were tensors, to learn when to send a request.
_SCHEDULE_KEYS = {"timestamp", "delay", "session_id"}


@dataclass(frozen=True)
class RecordedTensor:
    """A tensor as a file has it. Its type, and often its shape, are the deployment's to say."""

    # Values in row-major order, or their little-endian bytes.
    content: list[Any] | bytes | Array
    shape: tuple[int, ...] | None = None
    # What the shape is of: a whole request, a request but for the server's batch axis, or one
    # row of an array, whose other rows are other examples.
    extent: Literal["request", "sample", "row"] = "sample"
    # Its own place in the file, since the steps of a sequence may be far apart.
    where: str | None = None

    def array(self, info: TensorInfo, batched: bool) -> Array:
        """Return the array to send. Raises ValueError, which says what does not fit."""
        values = self._values(info.datatype)
        dims = info.shape[batched and self.extent != "request" :]
        shape = _inferred(dims, values.size) if self.shape is None else self.shape
        if self.extent == "row" and len(shape) < len(dims):
            shape = (1, *shape)
        if values.size != math.prod(shape):
            raise ValueError(f"has {values.size:,} values, and its shape is {list(shape)}")
        if not fits(shape, dims):
            raise ValueError(f"has the shape {list(shape)}, and the deployment takes {list(dims)}")
        return values.reshape((1,) * (len(info.shape) - len(dims)) + shape)

    def _values(self, datatype: str) -> Array:
        if isinstance(self.content, bytes):
            try:
                return unpack_values(self.content, datatype)
            except TritonproofError as error:
                raise ValueError(f"is not the bytes of {datatype} values: {error}") from None
        if datatype == "BYTES":
            items = np.ravel(np.asarray(self.content, object)).tolist()
            if not all(isinstance(item, str | bytes) for item in items):
                raise ValueError("must hold strings")
            try:
                return strings(items)
            except UnicodeEncodeError:
                raise ValueError("holds half of a \\u surrogate pair") from None
        return _numbers(self.content, datatype)


def _numbers(content: list[Any] | Array, datatype: str) -> Array:
    """Floats are rounded to the type. No other value may change."""
    if len(flat := np.ravel(content)) and flat.dtype.kind not in "fiubO":
        raise ValueError(f"must hold numbers of the type {datatype}")
    is_float = datatype in FLOAT_TYPES
    # NumPy makes floats of a list that holds integers on both sides of 2**63.
    given = flat if is_float or flat.dtype.kind != "f" else np.ravel(np.asarray(content, object))
    with suppress(OverflowError, FloatingPointError, ValueError), np.errstate(over="raise"):
        cast = given.astype(numpy_type(datatype))
        if is_float or np.array_equal(cast, given):
            return cast
    raise ValueError(f"holds a value that {datatype} cannot")


Tensors = Mapping[str, RecordedTensor]


@dataclass(frozen=True)
class RecordedRequest(PlainExample):
    """One example of a recording: a request, or the requests of one sequence."""

    # Its place in the file.
    where: str
    steps: Sequence[Tensors]
    is_sequence: bool = False
    # The outputs of each step, if the file has them.
    expected: Sequence[Tensors] = ()
    # Those of its first request that are the model's to read.
    parameters: Mapping[str, Any] = field(default_factory=dict)

    @property
    def summary(self) -> str:
        """Its number, and a hash by which a golden file can tell it from another."""
        digest = hashlib.sha256()
        for name, tensor in (item for step in self.steps for item in sorted(step.items())):
            content = tensor.content
            digest.update(ascii(name).encode())
            if isinstance(content, np.ndarray):
                digest.update(storable(content).tobytes())
            else:
                digest.update(content if isinstance(content, bytes) else ascii(content).encode())
        kind = "sequence" if self.is_sequence else "request"
        return f"{kind} {self.id} ({digest.hexdigest():.8})"

    def refusal(self, error: Exception) -> InputError:
        """Return the error for a reference that does not take this request."""
        return self.mistake(f"the reference refuses it: {error}. Mend or remove it.")

    def mistake(self, message: str) -> InputError:
        """Return an error whose message starts with this request's place."""
        return InputError(f"{self.where}: {message}")

    def arrays(
        self, tensors: Tensors, declared: Sequence[TensorInfo], batched: bool, whole: bool = True
    ) -> Arrays:
        """Decode one step's tensors. If `whole`, only an optional tensor may be missing."""
        where = next((each.where for each in tensors.values() if each.where), self.where)
        mistake = replace(self, where=where).mistake
        infos = {info.name: info for info in declared}
        if list(tensors) == [f"arr_{number}" for number in range(len(tensors))]:
            # NumPy gives these names to arrays that were saved with none.
            tensors = dict(zip([*infos, *tensors], tensors.values(), strict=False))
        if unknown := sorted(tensors.keys() - infos.keys() - _SCHEDULE_KEYS):
            hint = did_you_mean(unknown[0], infos)
            raise mistake(f"the deployment has no tensor '{unknown[0]}'. {hint}")
        for name, info in infos.items():
            if whole and name not in tensors and not info.optional:
                raise mistake(f"the input '{name}' is missing. Add it.")
        arrays = {}
        for name in (name for name in infos if name in tensors):
            try:
                arrays[name] = tensors[name].array(infos[name], batched)
            except ValueError as error:
                raise mistake(f"'{name}' {error}. Mend or remove it.") from None
        if batched and len({len(array) for array in arrays.values()}) > 1:
            raise mistake("its tensors have unlike numbers of rows. Mend or remove it.")
        return arrays


def _inferred(dims: Sequence[int], size: int) -> tuple[int, ...]:
    fixed = math.prod(n for n in dims if n != DYNAMIC)
    if dims.count(DYNAMIC) > 1 and size > fixed:
        raise ValueError(f"needs a 'shape', or --shape, to say how it fits {list(dims)}")
    if DYNAMIC not in dims and size != fixed:
        raise ValueError(f"has {size:,} values, and the deployment takes {list(dims)}")
    return tuple(max(size // max(fixed, 1), size > 0) if n == DYNAMIC else n for n in dims)
