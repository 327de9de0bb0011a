"""Requests that are made up from a signature, for a run with no data at all."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tritonproof.data.records import PlainExample
from tritonproof.errors import InputError
from tritonproof.tasks.sample_text import random_text
from tritonproof.tensors import DYNAMIC, FLOAT_TYPES, Array, Arrays, TensorInfo, numpy_type

CAVEAT = "on inputs made up from the signature, which proves little"
# The largest integer to send. If the reference refuses one, the next is tried.
INTEGER_RANGES = (99, 9, 1)
_SIZES = (8, 16)


@dataclass(frozen=True)
class MadeUpRequest(PlainExample):
    """An example that is only a seed, until the signature is known."""

    seed: int

    @property
    def summary(self) -> str:
        return f"{self.id} (seed {self.seed})"

    def refusal(self, error: Exception) -> InputError:
        """Return the error for a reference that does not take this request."""
        return InputError(
            f"The reference refuses inputs that are made up from the signature: {error}. "
            "Give real ones with --data."
        )

    def arrays(self, inputs: Sequence[TensorInfo], batched: bool, largest: int) -> Arrays:
        """Return a value for each input that is not optional, with integers up to `largest`."""
        random = np.random.default_rng(self.seed)
        size = int(random.choice(_SIZES))
        arrays = {}
        for info in (each for each in inputs if not each.optional):
            free = 1 if info.datatype == "BYTES" else size
            shape = [free if n == DYNAMIC else n for n in info.shape]
            arrays[info.name] = _values(
                info, [1, *shape[1:]] if batched else shape, largest, random
            )
        return arrays


def _values(info: TensorInfo, shape: list[int], largest: int, random: np.random.Generator) -> Array:
    name = info.name.lower()
    if info.datatype == "BYTES":
        count = int(np.prod(shape))
        return np.reshape(
            [random_text(int(random.integers(1, 24)), random) for _ in range(count)], shape
        )
    if "mask" in name or "type" in name:
        values = np.full(shape, int("mask" in name))
    elif info.datatype in FLOAT_TYPES:
        values = random.normal(size=shape) if largest > 1 else random.uniform(0.1, 1, shape)
    else:
        is_picture = info.datatype == "UINT8" and len(shape) > 2
        values = random.integers(0, 256 if is_picture else largest + 1, shape)
    return values.astype(numpy_type(info.datatype))
