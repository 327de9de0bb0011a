"""The requests that a benchmark cycles through."""

from collections.abc import Sequence

import numpy as np

from tritonproof.errors import InputError
from tritonproof.tasks.base import Codec, Example
from tritonproof.tensors import DYNAMIC, Arrays, Signature, numpy_type

MAX_PAYLOADS = 32
DEFAULT_LENGTH = 128


def from_examples(codec: Codec, examples: Sequence[Example], rows: int, seed: int) -> list[Arrays]:
    """A seeded draw from the data, in no order of length, as traffic comes."""
    random = np.random.default_rng(seed)
    encoded = codec.encode(
        [examples[i] for i in random.permutation(len(examples))[: MAX_PAYLOADS * rows]]
    )
    encoded = [encoded[index] for index in random.permutation(len(encoded))]
    count = min(MAX_PAYLOADS, max(len(encoded) // rows, 4))
    if not codec.can_pad:
        return [codec.collate([row] * rows) for row in encoded[:count]]
    return [
        codec.collate([encoded[(number * rows + row) % len(encoded)] for row in range(rows)])
        for number in range(count)
    ]


def from_signature(signature: Signature, rows: int, length: int | None, seed: int) -> list[Arrays]:
    """For a model whose task is unknown. Integers are 1, which suits an id, a mask and a type."""
    random, arrays = np.random.default_rng(seed), {}
    for info in (info for info in signature.inputs if not info.optional):
        if info.datatype == "BF16":
            raise InputError(f"Cannot make up BF16 values for '{info.name}'.")
        shape = [size if size != DYNAMIC else length or DEFAULT_LENGTH for size in info.shape]
        shape[0] = rows if signature.max_batch_size or has_batch_axis(signature) else shape[0]
        if info.datatype == "BYTES":
            arrays[info.name] = np.full(shape, "some text")
        else:
            values = random.random(shape) if info.datatype.startswith("FP") else np.ones(shape)
            arrays[info.name] = values.astype(numpy_type(info.datatype))
    return [arrays]


def has_batch_axis(signature: Signature) -> bool:
    return all(len(info.shape) > 1 and info.shape[0] == DYNAMIC for info in signature.inputs)
