"""Convert arrays to and from the bytes that gRPC and HTTP both carry."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from tritonclient import utils

from tritonproof.errors import RequestFailed, ServerError
from tritonproof.tensors import FLOAT_TYPES, NUMBER_TYPES, Array, bytes_of, numpy_type, strings


@dataclass(frozen=True)
class WireTensor:
    """A tensor as it is sent: its name, Triton type, shape and raw bytes."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    content: bytes


def pack(name: str, array: Array, datatype: str | None = None) -> WireTensor:
    """Encode an array as `datatype`, which is the type that the model declares for the input.

    Floats are rounded to the nearest value of a narrower float type. Where `datatype` is None or
    cannot hold the values, the array keeps its own type, and the server says what is wrong.
    """
    if array.dtype.kind in "USO":
        content = b"".join(len(item).to_bytes(4, "little") + item for item in bytes_of(array))
        return WireTensor(name, "BYTES", array.shape, content)
    if datatype in NUMBER_TYPES:
        with np.errstate(over="ignore", invalid="ignore"):
            cast = array.astype(_stored_type(datatype), copy=False)
        if cast is array or datatype in FLOAT_TYPES or np.array_equal(cast, array):
            return WireTensor(name, datatype, array.shape, cast.tobytes())
    return WireTensor(name, utils.np_to_triton_dtype(array.dtype), array.shape, array.tobytes())


def _stored_type(datatype: str) -> np.dtype[Any]:
    return np.dtype(bfloat16 if datatype == "BF16" else numpy_type(datatype))


def unpack_values(content: bytes, datatype: str) -> Array:
    """Decode raw bytes into one row of values, or raise RequestFailed if they cannot be such."""
    if datatype == "BYTES":
        try:
            return strings(list(utils.deserialize_bytes_tensor(content)))
        except struct.error:
            raise RequestFailed("each string must follow its length, given in 4 bytes") from None
    stored = _stored_type(datatype)
    if len(content) % stored.itemsize:
        raise RequestFailed(f"{len(content):,} bytes are no whole number of {datatype} values")
    return np.frombuffer(content, stored).astype(numpy_type(datatype), copy=False)


def unpack(tensor: WireTensor) -> Array:
    """Decode an output. BF16 is widened to float32, and BYTES are text if they are UTF-8."""
    if not tensor.content and 0 not in tensor.shape:
        raise ServerError(
            f"Triton sent no data for output '{tensor.name}'. Its Python backend does that when "
            "it was built for NumPy 1 and finds NumPy 2: install 'numpy<2' where it runs."
        )
    values = unpack_values(tensor.content, tensor.datatype)
    if values.size != math.prod(tensor.shape):
        raise _wrong_count(tensor.name, tensor.shape, values.size)
    return values.reshape(tensor.shape)


def pack_values(name: str, datatype: str, shape: Sequence[int], values: Any) -> WireTensor:
    """Encode an output that came as a list, which may be nested. JSON's null stands for NaN."""
    try:
        if datatype == "BYTES":
            array = strings(np.array(values, object).ravel().tolist())
        else:
            array = np.array(values, numpy_type(datatype))
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise RequestFailed(f"output '{name}' does not hold {datatype} values") from None
    if array.size != math.prod(shape):
        raise _wrong_count(name, shape, array.size)
    return replace(pack(name, array, datatype), shape=tuple(shape))


def _wrong_count(name: str, shape: Sequence[int], count: int) -> RequestFailed:
    return RequestFailed(f"output '{name}' claims the shape {list(shape)} but holds {count} values")
