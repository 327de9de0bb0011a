"""Make the requests that a benchmark cycles through."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from tritonproof.core.sequence_arrays import SHAPES_SUFFIX
from tritonproof.tasks.base import Example
from tritonproof.tasks.codec import Codec, EncodedRow
from tritonproof.tensors import DYNAMIC, FLOAT_TYPES, Arrays, Signature, batch_kind, numpy_type

MAX_PAYLOADS = 32
DEFAULT_LENGTH = 128
DEFAULT_STEPS = 20


def from_examples(codec: Codec, examples: Sequence[Example], rows: int, seed: int) -> list[Arrays]:
    """Draw requests of `rows` rows from the data, in no order of length, as traffic comes."""
    random = np.random.default_rng(seed)
    encoded = codec.encode(
        [examples[i] for i in random.permutation(len(examples))[: MAX_PAYLOADS * rows]]
    )
    encoded = [encoded[index] for index in random.permutation(len(encoded))]
    count = min(MAX_PAYLOADS, max(len(encoded) // rows, 4))
    if not codec.can_pad:
        return [codec.collate(_shaped_alike(encoded, number, rows)) for number in range(count)]
    return [
        codec.collate([encoded[(number * rows + row) % len(encoded)] for row in range(rows)])
        for number in range(count)
    ]


def _shaped_alike(encoded: Sequence[EncodedRow], number: int, rows: int) -> list[EncodedRow]:
    """Return the rows of that request: its first, and the next ones that have the same shapes."""
    start = number * rows % len(encoded)
    shapes = [batch_kind(row.arrays) for row in encoded]
    order = [*range(start, len(encoded)), *range(start)]
    return list(islice(cycle(encoded[n] for n in order if shapes[n] == shapes[start]), rows))


def with_steps(sequences: Arrays, steps: int) -> Arrays:
    """Cut or repeat each sequence to that many steps."""
    return {name: a[:, np.arange(steps) % a.shape[1]] for name, a in sequences.items()}


def from_signature(signature: Signature, rows: int, length: int | None, seed: int) -> list[Arrays]:
    """Make up a request for a model whose task is unknown.

    Integers are 1, which suits an id, a mask and a token type alike. For a stateful model, `length`
    is the number of steps.
    """
    random = np.random.default_rng(seed)
    arrays = {}
    for info in signature.inputs:
        if info.optional or info.name.endswith(SHAPES_SUFFIX):
            continue
        free = DEFAULT_LENGTH if signature.has_steps else length or DEFAULT_LENGTH
        shape = [size if size != DYNAMIC else free for size in info.shape]
        if signature.has_steps:
            shape[1] = length or DEFAULT_STEPS
        shape[0] = rows if signature.max_batch_size or has_batch_axis(signature) else shape[0]
        if info.datatype == "BYTES":
            arrays[info.name] = np.full(shape, "some text")
        else:
            values = random.random(shape) if info.datatype in FLOAT_TYPES else np.ones(shape)
            arrays[info.name] = values.astype(numpy_type(info.datatype))
    return [arrays]


def has_batch_axis(signature: Signature) -> bool:
    """Say whether every input has a free first axis that can stand for the batch."""
    return all(len(info.shape) > 1 and info.shape[0] == DYNAMIC for info in signature.inputs)
