"""Find a reference's weight among those of a file, by value and never by name."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tritonproof.tensors import Array

_SAMPLED_VALUES = 512
# Below this likeness of their signs, a stored tensor is some other weight.
_LEAST_LIKENESS = 0.75


def by_shape(arrays: Iterable[Array]) -> dict[tuple[int, ...], list[Array]]:
    """Group arrays by their shape, with each matrix also transposed."""
    groups = defaultdict(list)
    for array in arrays:
        groups[array.shape].append(array)
        if array.ndim == 2:
            groups[array.shape[::-1]].append(array.T)
    return groups


def likest(own: Array, candidates: Sequence[Array]) -> Array | None:
    """Return the candidate that holds the same weight, or None if none does.

    Signs survive rounding and positive scales, and a few changed values do not sway them.
    """
    picks = np.random.default_rng(0).integers(own.size, size=_SAMPLED_VALUES)
    places = np.unravel_index(picks, own.shape)

    def likeness(candidate: Array) -> float:
        values = centred(candidate[places])
        agree = np.sign(values) == np.sign(own[places])
        return float(np.mean(agree | ((values == 0) & (candidate.itemsize == 1))) * values.any())

    best = max(candidates, key=likeness, default=None)
    return best if best is not None and likeness(best) >= _LEAST_LIKENESS else None


def centred(stored: Array) -> Array:
    """Unsigned 8-bit weights have their zero near the middle of the range."""
    values = stored.astype(np.float32)
    return values - np.median(values) if stored.dtype == np.uint8 else values
