"""Probes for a module of which only example inputs, and their domains, are known."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tritonproof.core.binding import BATCH, Port
from tritonproof.core.check_names import CheckName
from tritonproof.core.reference import Bounds
from tritonproof.tasks.codec import InputSpace, Probe, Random
from tritonproof.tasks.module.domains import Domain, Interval
from tritonproof.tensors import Array, Arrays, Capacity, row_count

# The size of each named axis.
Sizes = dict[str, int]
# An input's name, and one of its axes.
Axis = tuple[str, int]

# A larger table is sampled, with both of its ends, to bound the cost.
_MAX_SWEEP_REQUESTS = 2048
_MAX_SWEPT_IDS = 65_536
_RANGE_PROBES = 8
_RANGE_ROWS = 16


def axis_sizes(ports: Sequence[Port], arrays: Arrays) -> Sizes:
    """Return the size that each named axis has in a batch."""
    return {
        axis: size
        for port in ports
        for axis, size in zip(port.axes, arrays[port.name].shape, strict=True)
        if isinstance(axis, str) and axis != BATCH
    }


def resized(arrays: Arrays, sizes: Mapping[Axis, int]) -> Arrays:
    """Cut or repeat each of those axes to its size."""
    result = dict(arrays)
    for (name, axis), size in sizes.items():
        if name in result and result[name].shape[axis]:
            result[name] = result[name].take(range(size), axis=axis, mode="wrap")
    return result


def resized_rows(ports: Sequence[Port], arrays: Arrays, rows: list[int], sizes: Sizes) -> Arrays:
    """Return those rows, with each named axis cut or repeated to its size."""
    by_place = {
        (port.name, index): sizes[axis]
        for port in ports
        for index, axis in enumerate(port.axes)
        if axis in sizes
    }
    return resized({port.name: arrays[port.name][rows] for port in ports}, by_place)


def look_alikes(first: Arrays, other: Arrays, names: Iterable[str]) -> list[Probe]:
    """Return a row, and then that row with each of these inputs in turn taken from another."""
    changed = [Probe(f"another {name}", first | {name: other[name]}) for name in names]
    return [Probe("a plain row", first), *changed]


@dataclass(frozen=True)
class _IdSlot:
    """Where in a row the ids of one table go."""

    input: str
    # None for the whole input.
    column: int | None
    count: int

    def of(self, arrays: Arrays) -> Array:
        return arrays[self.input] if self.column is None else arrays[self.input][:, self.column]

    def __str__(self) -> str:
        return f"ids of {self.input}" + ("" if self.column is None else f"[{self.column}]")


@dataclass(frozen=True)
class ModuleSpace(InputSpace):
    """Rows start as the examples' own, and are moved about inside each input's domain."""

    ports: Sequence[Port]
    examples: Arrays
    domains: Mapping[str, Domain]
    # For each named axis, the sizes that the reference takes, in rising order.
    accepted: Mapping[str, list[int]]
    capacity: Capacity
    random: Random
    # Whether the deployment takes sizes past those that are probed.
    open_ended: bool = False

    @property
    def max_length(self) -> int:
        return max((sizes[-1] for sizes in self.accepted.values()), default=1)

    @property
    def longest_accepted(self) -> int | None:
        return None if self.open_ended else self.max_length

    @property
    def bounds(self) -> Bounds:
        floats = (name for name, array in self.examples.items() if array.dtype.kind == "f")
        return {
            name: (domain.low, domain.high)
            for name in floats
            if isinstance(domain := self.domains[name], Interval)
        }

    def batch(self, rows: int, length: int) -> Arrays:
        return self._drawn(rows, {axis: self._nearest(axis, length) for axis in self.accepted})

    def shape_probes(self) -> Mapping[CheckName, list[Probe]]:
        first = self._drawn(1, {})
        other = self._drawn(1, {})
        probes = {
            CheckName.LENGTHS: [
                Probe(f"{axis} {size}", self._drawn(1, {axis: size}))
                for axis, sizes in self.accepted.items()
                for size in sizes
            ],
            CheckName.LOOK_ALIKES: look_alikes(first, other, first.keys()),
        }
        slots = list(self._slots())
        return probes | ({CheckName.TABLES: self._sweep(slots)} if slots else {})

    def coverage_probes(self) -> tuple[list[Probe], str]:
        anywhere = [self._drawn(_RANGE_ROWS, {}, share=1) for _ in range(_RANGE_PROBES)]
        corners = [self._corners(share) for share in (0, 0.5, 0.5, 1)]
        probes = [Probe("any values in range", inputs) for inputs in (*anywhere, *corners)]
        return probes, "values from the whole range of each input, and its corners"

    def table_probes(self, size: int, rows: Sequence[int]) -> list[Probe]:
        slots = [slot for slot in self._slots() if slot.count == size]
        # Tables that are packed into one, or hashed into, have another size than their ids.
        slots = slots or [slot for slot in self._slots() if slot.count > max(rows)]
        # Other inputs may mute a row, so each is tried in several companies.
        return self._dealt({slot: np.repeat(rows, _RANGE_ROWS) for slot in slots})

    def id_coverage(self, requests: Sequence[Arrays]) -> dict[str, tuple[int, int]]:
        covered = {}
        for slot in self._slots():
            ids = np.unique(np.concatenate([slot.of(inputs).ravel() for inputs in requests]))
            covered[str(slot)] = (int(((ids >= 0) & (ids < slot.count)).sum()), slot.count)
        return covered

    def _slots(self) -> Iterator[_IdSlot]:
        for name, domain in self.domains.items():
            if isinstance(domain, Interval) and domain.are_ids:
                highs = domain.high.ravel().tolist()
                if len(set(highs)) == 1:
                    yield _IdSlot(name, None, highs[0] + 1)
                else:
                    yield from (_IdSlot(name, n, high + 1) for n, high in enumerate(highs))

    def _sweep(self, slots: Sequence[_IdSlot]) -> list[Probe]:
        sample = self._drawn(self.capacity.max_rows, {})
        decks = {}
        for slot in slots:
            most = min(_MAX_SWEPT_IDS, _MAX_SWEEP_REQUESTS * slot.of(sample).size)
            ids = self.random.choice(slot.count, min(slot.count, most), replace=False)
            if slot.count > most:
                ids[-2:] = (0, slot.count - 1)
            decks[slot] = ids
        return self._dealt(decks)

    def _dealt(self, decks: Mapping[_IdSlot, Array]) -> list[Probe]:
        """Deal each deck's ids into its slot of as many full batches as the largest needs."""
        left = dict(decks)
        probes = []
        while any(len(ids) for ids in left.values()):
            # A mask lets its first place through, so with that everywhere it hides no id.
            inputs = self._drawn(self.capacity.max_rows, {}, share=1, unmasked=True)
            for slot, ids in left.items():
                places = slot.of(inputs)
                count = min(places.size, len(ids))
                places[np.unravel_index(np.arange(count), places.shape)] = ids[:count]
                left[slot] = ids[count:]
            probes.append(Probe("a sweep of the ids", inputs))
        return probes

    def _corners(self, share: float) -> Arrays:
        """A batch with that share of its values at their upper end, and the rest at their lower."""
        arrays = self._drawn(4, {})
        return {
            name: self.domains[name].extreme(array, self.random.random(array.shape) < share)
            for name, array in arrays.items()
        }

    def _nearest(self, axis: str, size: int) -> int:
        return min(self.accepted[axis], key=lambda n: abs(n - size))

    def _drawn(self, rows: int, sizes: Sizes, share: float = 0.4, unmasked: bool = False) -> Arrays:
        picks = self.random.integers(row_count(self.examples), size=self.capacity.rows_for(rows))
        usual = axis_sizes(self.ports, self.examples)
        usual = {axis: self._nearest(axis, usual[axis]) for axis in self.accepted}
        arrays = resized_rows(self.ports, self.examples, picks.tolist(), usual | sizes)
        for name, array in arrays.items():
            domain = self.domains[name]
            if unmasked and not isinstance(domain, Interval):
                arrays[name] = np.broadcast_to(array[..., :1], array.shape).copy()
            else:
                arrays[name] = domain.disturbed(array, share, self.random)
        return arrays
