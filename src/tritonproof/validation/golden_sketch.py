"""Hold every value of a large output to a tolerance, while storing one bit for each.

The number line is cut into cells that are two tolerances wide. A sketch keeps whether each value's
cell is odd or even, and hashes of the cells' numbers. A later value that is within a tolerance of
the recorded one finds that cell again, as the nearest one of that parity, so the hashes agree. A
value that is more than three tolerances away finds another.
"""

import base64
import hashlib
import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, model_validator

from tritonproof.tensors import Array
from tritonproof.validation.tolerances import ToleranceCurve

# An output is hashed in this many stretches, so that a difference can be placed.
_STRETCHES = 8
# By Hoeffding's bound, a randomly signed sum of errors is this many deviations out once in 1e13.
_DEVIATIONS = 8
# A value that is more tolerances from zero than this must stay equal. It would swamp a sum.
_MOST_TOLERANCES = 2.0**40


class Sketch(BaseModel):
    """All the values of one output of one example."""

    size: Annotated[int, Field(ge=1)]
    # So many neighbouring values are summed into one, where a bit for each would be too much.
    group: Annotated[int, Field(ge=1)] = 1
    # In base64.
    parities: str
    hashes: str

    @model_validator(mode="after")
    def _require_whole(self) -> "Sketch":
        cells = math.ceil(self.size / self.group)
        has_all_bits = len(base64.b64decode(self.parities)) == math.ceil(cells / 8)
        if not has_all_bits or len(self.hashes.split()) != len(_stretches(cells)):
            raise ValueError("a sketch is damaged")
        return self

    @classmethod
    def of(cls, values: Array, curve: ToleranceCurve, most_bits: int) -> "Sketch":
        """Sketch a flat array that is not empty."""
        group = math.ceil(values.size / most_bits)
        placed = _Placed.of(values, curve, group)
        cells = np.rint(placed.positions).astype(np.int64)
        return cls(
            size=values.size,
            group=group,
            parities=base64.b64encode(np.packbits(cells % 2).tobytes()).decode(),
            hashes=" ".join(placed.hashes(cells)),
        )

    def changed(self, values: Array, curve: ToleranceCurve) -> list[range]:
        """Return the stretches of a flat array of the same size in which some value has changed."""
        placed = _Placed.of(values, curve, self.group)
        bits = np.frombuffer(base64.b64decode(self.parities), np.uint8)
        odd = np.unpackbits(bits, count=len(placed.positions))
        cells = 2 * np.rint((placed.positions - odd) / 2).astype(np.int64) + odd
        pairs = zip(_stretches(len(cells)), placed.hashes(cells), self.hashes.split(), strict=True)
        return [
            range(each.start * self.group, min(each.stop * self.group, self.size))
            for each, now, then in pairs
            if now != then
        ]

    @property
    def resolution(self) -> int:
        """One value that changes by more than this many tolerances is sure to show."""
        smallest_weight = 1 if self.group == 1 else 0.5
        return math.ceil(3 * _honest_sum(self.group) / smallest_weight)


@dataclass(frozen=True)
class _Placed:
    """Where an output's values lie among the cells."""

    # For each group, in cells from zero.
    positions: Array
    group: int
    values: Array
    # The values that have no cell and must stay equal: NaN, infinities, those with no tolerance.
    exact: Array

    @classmethod
    def of(cls, values: Array, curve: ToleranceCurve, group: int) -> "_Placed":
        units = _in_tolerances(values.astype(np.float64), curve)
        exact = ~(np.abs(units) < _MOST_TOLERANCES)
        units[exact] = 0
        if group > 1:
            units = np.add.reduceat(units * _weights(units.size), np.arange(0, units.size, group))
        # A little wider, so that a change of exactly one tolerance is not left to rounding.
        return cls(units / (2.002 * _honest_sum(group)), group, values, exact)

    def hashes(self, cells: Array) -> list[str]:
        hashes = []
        for each in _stretches(len(cells)):
            own = slice(each.start * self.group, each.stop * self.group)
            exact = self.exact[own]
            digest = hashlib.sha256(cells[each.start : each.stop].astype("<i8").tobytes())
            digest.update(np.packbits(exact).tobytes())
            digest.update(_canonical_bytes(self.values[own][exact]))
            hashes.append(digest.hexdigest()[:10])
        return hashes


def _in_tolerances(values: Array, curve: ToleranceCurve) -> Array:
    """Count the tolerances between zero and each value. With no tolerance, the count is NaN."""
    tops, allowed = np.array(curve.steps, np.float64).T
    if not allowed.all():
        return np.full(values.shape, np.nan)
    # A value may move down into a tighter step, so each step begins one tolerance early.
    starts = np.maximum(np.append(0, tops[:-1]) - allowed, 0)
    starts = np.minimum.accumulate(starts[::-1])[::-1]
    before = np.append(0, np.cumsum(np.diff(starts) / allowed[:-1]))
    magnitudes = np.abs(values)
    step = np.searchsorted(starts, magnitudes, side="right") - 1
    with np.errstate(over="ignore", invalid="ignore"):
        return np.copysign(before[step] + (magnitudes - starts[step]) / allowed[step], values)


def _weights(count: int) -> Array:
    """Weights of either sign, from 0.5 to 1 in size, so that large changes hardly ever cancel.

    They are part of the file format, so they do not come from a generator that NumPy may change.
    """
    draws = np.frombuffer(hashlib.shake_128(b"golden").digest(2 * count), "<i2") / 2**16
    return draws + np.copysign(0.5, draws)


def _honest_sum(group: int) -> float:
    """How many tolerances a group's sum may move, while each of its values moves by at most one."""
    return min(group, _DEVIATIONS * math.sqrt(group))


def _stretches(cells: int) -> list[range]:
    length = math.ceil(cells / _STRETCHES)
    return [range(start, min(start + length, cells)) for start in range(0, cells, length)]


def _canonical_bytes(values: Array) -> bytes:
    if values.dtype.kind != "f":
        return values.astype("<i8").tobytes()
    # NaN has many spellings, and zero has two.
    return np.where(np.isnan(values), np.nan, values + 0.0).astype("<f8").tobytes()
