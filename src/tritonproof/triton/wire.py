"""Arrays to bytes and back, as both protocols carry them."""

import math
from dataclasses import dataclass

import numpy as np
from tritonclient import utils

from tritonproof.errors import RequestFailed, ServerError
from tritonproof.tensors import Array, is_text, numpy_type


@dataclass(frozen=True)
class WireTensor:
    name: str
    datatype: str
    shape: tuple[int, ...]
    content: bytes


def pack(name: str, array: Array) -> WireTensor:
    if is_text(array):
        encoded = np.array([text.encode() for text in array.ravel().tolist()], dtype=object)
        return WireTensor(name, "BYTES", array.shape, utils.serialize_byte_tensor(encoded).item())
    return WireTensor(name, utils.np_to_triton_dtype(array.dtype), array.shape, array.tobytes())


def unpack(tensor: WireTensor) -> Array:
    if not tensor.content and 0 not in tensor.shape:
        raise ServerError(
            f"Triton sent no data for output '{tensor.name}'. Its Python backend does that when "
            "it was built for NumPy 1 and finds NumPy 2: install 'numpy<2' where it runs."
        )
    values: Array
    if tensor.datatype == "BYTES":
        items = utils.deserialize_bytes_tensor(tensor.content)
        values = np.array([item.decode(errors="replace") for item in items], dtype=np.str_)
    else:
        stored = np.dtype(np.uint16 if tensor.datatype == "BF16" else numpy_type(tensor.datatype))
        values = np.frombuffer(tensor.content, stored, len(tensor.content) // stored.itemsize)
        if tensor.datatype == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
    if values.size != math.prod(tensor.shape):
        raise RequestFailed(
            f"output '{tensor.name}' claims the shape {list(tensor.shape)} "
            f"but holds {values.size} values"
        )
    return values.reshape(tensor.shape)
