"""Probes for a module of which only example inputs are known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tritonproof.runners.binding import BATCH, Port
from tritonproof.tasks.base import Probe, Random
from tritonproof.tensors import Array, Arrays, Capacity, row_count

Sizes = dict[str, int]


def axis_sizes(ports: Sequence[Port], arrays: Arrays) -> Sizes:
    return {
        axis: size
        for port in ports
        for axis, size in zip(port.axes, arrays[port.name].shape, strict=True)
        if isinstance(axis, str) and axis != BATCH
    }


def resized(ports: Sequence[Port], arrays: Arrays, rows: list[int], sizes: Sizes) -> Arrays:
    """Those rows, with each named axis cut or repeated to its size."""
    result = {}
    for port in ports:
        array = arrays[port.name][rows]
        for index, axis in enumerate(port.axes):
            if isinstance(axis, str) and axis in sizes:
                array = array.take(range(sizes[axis]), axis=index, mode="wrap")
        result[port.name] = array
    return result


@dataclass(frozen=True)
class ModuleSpace:
    """Rows are the examples' own, disturbed inside the range that the examples show."""

    coverage_check: ClassVar[str] = "values"

    ports: Sequence[Port]
    examples: Arrays
    # For each named axis, the sizes that the reference takes, in rising order.
    accepted: Mapping[str, list[int]]
    capacity: Capacity
    random: Random

    @property
    def max_length(self) -> int:
        return max((sizes[-1] for sizes in self.accepted.values()), default=1)

    def batch(self, rows: int, length: int) -> Arrays:
        nearest = {
            axis: min(sizes, key=lambda n: abs(n - length)) for axis, sizes in self.accepted.items()
        }
        return self._drawn(rows, nearest)

    def varied_batch(self, rows: int, length: int) -> Arrays:
        return self.batch(rows, length)

    def shape_probes(self) -> Mapping[str, list[Probe]]:
        first = self._drawn(1, {})
        other = self._drawn(1, {})
        alike = [Probe(f"another {name}", first | {name: other[name]}) for name in first]
        return {
            "lengths": [
                Probe(f"{axis} {size}", self._drawn(1, {axis: size}))
                for axis, sizes in self.accepted.items()
                for size in sizes
            ],
            "look-alikes": [Probe("a plain row", first), *alike],
        }

    def coverage_probes(self) -> tuple[list[Probe], str]:
        probes = [Probe("any values in range", self._drawn(4, {}, share=1)) for _ in range(8)]
        return probes, "values from the whole range of the example inputs"

    def _drawn(self, rows: int, sizes: Sizes, share: float = 0.4) -> Arrays:
        picks = self.random.integers(row_count(self.examples), size=self.capacity.rows_for(rows))
        usual = axis_sizes(self.ports, self.examples)
        usual = {a: min(s, key=lambda n: abs(n - usual[a])) for a, s in self.accepted.items()}
        arrays = resized(self.ports, self.examples, picks.tolist(), usual | sizes)
        return {name: self._disturbed(a, self.examples[name], share) for name, a in arrays.items()}

    def _disturbed(self, array: Array, seen: Array, share: float) -> Array:
        low, high = seen.min(), seen.max()
        if is_mask(seen):
            # A mask of all zeros may be no valid input, so masks stay as the examples have them.
            return array
        if array.dtype.kind == "f":
            fresh = self.random.uniform(low, high, array.shape)
            return ((1 - share) * array + share * fresh).astype(array.dtype)
        other = self.random.integers(low, high, array.shape, array.dtype, endpoint=True)
        return np.where(self.random.random(array.shape) < share, other, array)


def is_mask(array: Array) -> bool:
    return bool(np.isin(array, (0, 1)).all() or not np.isfinite(array).all())
