"""Which values each input of a plain module may take, as its examples and the module show."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tritonproof.tasks.codec import Random
from tritonproof.tensors import Array

# An input with at most this many values in a row may give each a range of its own.
MAX_COLUMNS = 64
# The range of an input whose examples hold only one value, and so show none.
_UNSHOWN_FLOATS = 3.0
_UNSHOWN_INTEGERS = 15

# Says whether the module takes a row with this value in that column, or with None, in all.
Accepts = Callable[[int, int | None], bool]


class Domain(ABC):
    """The values that one input may take."""

    @abstractmethod
    def disturbed(self, array: Array, share: float, random: Random) -> Array:
        """Return rows that are `share` of the way from these to random ones."""

    def extreme(self, array: Array, high: Array) -> Array:
        """Return rows at the ends of the range: the upper end where `high` is true."""
        return array


class Unchanged(Domain):
    """An input that stays as the examples have it, such as a mask that holds infinities."""

    def disturbed(self, array: Array, share: float, random: Random) -> Array:
        return array


@dataclass(frozen=True)
class TwoValued(Domain):
    """A mask, or flags. A row's first value is kept, since a mask must let something through."""

    values: tuple[float, float]

    def disturbed(self, array: Array, share: float, random: Random) -> Array:
        fresh = random.choice(self.values, array.shape).astype(array.dtype)
        changed = random.random(array.shape) < share
        if array.ndim > 1 and array.shape[-1] > 1:
            changed[..., 0] = False
        return np.where(changed, fresh, array)


@dataclass(frozen=True)
class Interval(Domain):
    """Numbers between two ends, which broadcast against a row."""

    low: Array
    high: Array
    # For integers that pick a row of a table: all from 0 to `high` are ids.
    are_ids: bool = False

    def disturbed(self, array: Array, share: float, random: Random) -> Array:
        if array.dtype.kind == "f":
            fresh = random.uniform(self.low, self.high, array.shape)
            return ((1 - share) * array + share * fresh).astype(array.dtype)
        other = random.integers(self.low, self.high, array.shape, endpoint=True).astype(array.dtype)
        return np.where(random.random(array.shape) < share, other, array)

    def extreme(self, array: Array, high: Array) -> Array:
        return np.broadcast_to(np.where(high, self.high, self.low), array.shape).astype(array.dtype)

    def widened(self) -> "Interval":
        """Return twice the range, without crossing 0, or 1 for shares, if the examples do not."""
        half = (self.high - self.low) / 2
        low = np.where(self.low >= 0, np.maximum(self.low - half, 0), self.low - half)
        high = np.where(self.high <= 0, np.minimum(self.high + half, 0), self.high + half)
        shares = (self.low >= 0) & (self.high <= 1)
        return Interval(low, np.where(shares, np.minimum(high, 1), high))


def has_columns(examples: Array) -> bool:
    """Say whether an input is like a table's row, whose columns may each have their own range."""
    return examples.ndim == 2 and examples.shape[1] <= MAX_COLUMNS


def mask_domain(name: str, examples: Array) -> Domain | None:
    """Return the domain of an input that its type, name or values show to be a mask or flags."""
    if not np.isfinite(examples).all():
        return Unchanged()
    values = np.unique(examples).tolist()
    if examples.dtype.kind == "b" or ("mask" in name.lower() and set(values) <= {0, 1}):
        return TwoValued((0, 1))
    additive = len(values) == 2 and values[1] == 0 and values[0] <= -1000
    return TwoValued(tuple(values)) if values == [0, 1] or additive else None


def float_domain(examples: Array, by_column: bool) -> Interval:
    """Return the range of the examples. A column that is constant in them gets the whole range."""
    low = np.array(examples.min(), float)
    high = np.array(examples.max(), float)
    if low == high:
        return Interval(low - _UNSHOWN_FLOATS, high + _UNSHOWN_FLOATS)
    if not by_column:
        return Interval(low, high)
    varies = np.ptp(examples, axis=0) > 0
    return Interval(np.where(varies, examples.min(0), low), np.where(varies, examples.max(0), high))


def id_domain(examples: Array, accepts: Accepts, limit: int, by_column: bool) -> Interval | None:
    """Find by bisection the largest value that the module takes. None if it takes even `limit`."""

    def largest(start: int, column: int | None) -> int:
        refused = bisect_left(
            range(start + 1, limit + 1), True, key=lambda v: not accepts(v, column)
        )
        return start + refused

    if by_column:
        high = np.array([largest(int(top), n) for n, top in enumerate(examples.max(axis=0))])
        shown = examples.max(axis=0)
    else:
        high = np.array(largest(int(examples.max()), None))
        shown = examples.max()
    if (high >= limit).all():
        return None
    lowest = min(int(examples.min()), 0) if accepts(0, None) else int(examples.min())
    return Interval(np.array(lowest), np.where(high >= limit, shown, high), are_ids=True)


def integer_domain(examples: Array) -> Interval:
    """Return the range of the examples, for integers that pick no row of a table."""
    low = int(examples.min())
    high = int(examples.max())
    top = min(low + _UNSHOWN_INTEGERS, np.iinfo(examples.dtype).max)
    return Interval(np.array(low), np.array(high if high > low else top))
