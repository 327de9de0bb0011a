"""Probes from recorded rows, which are rebatched, reordered, mixed, and cut to other sizes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.core.sequence_arrays import SHAPES_SUFFIX
from tritonproof.spec import Limits
from tritonproof.tasks.codec import InputSpace, Probe, Random
from tritonproof.tasks.module import domains
from tritonproof.tasks.module.probes import Axis, look_alikes, resized
from tritonproof.tasks.text.text_kinds import ODDITIES, is_key, kinds_of
from tritonproof.tensors import (
    Array,
    Arrays,
    Capacity,
    as_text,
    batch_kind,
    is_text,
    joined,
    split_parameters,
)

_VALUE_PROBES = 8
_VALUE_ROWS = 16
_MAX_SIZES = 12
# With fewer rows of a shape than this, probes would repeat one another.
_FEW_ROWS = 16
_LONGEST_SEQUENCE = 257


@dataclass
class RowSpace(InputSpace):
    """Draws on a pool of rows, each a batch of one."""

    pool: Sequence[Arrays]
    # The axes that both sides leave free.
    free: Sequence[Axis]
    capacity: Capacity
    limits: Limits
    # Says whether the reference takes a request.
    takes: Callable[[Arrays], bool]
    length_of: Callable[[Arrays], int]
    # Whether probes may go past what was recorded, in size and in the text that they hold.
    may_exceed: bool
    may_invent_text: bool
    are_sequences: bool
    random: Random
    # Whether rows are drawn as they are, since a mixed one holds nothing to find.
    keeps_rows: bool = False

    def __post_init__(self) -> None:
        order = self.random.permutation(len(self.pool))
        self._by_shape: dict[object, list[Arrays]] = defaultdict(list)
        for row in (self.pool[number] for number in order):
            self._by_shape[batch_kind(row)].append(row)
        self._decks: dict[object, Iterator[Arrays]] = {}

    @property
    def max_length(self) -> int:
        return max(map(self.length_of, self.pool))

    @property
    def longest_accepted(self) -> int | None:
        has_text = any(map(is_text, split_parameters(self.pool[0])[0].values()))
        return None if self.free or has_text else self.max_length

    @property
    def gaps(self) -> Sequence[str]:
        return ("values unlike those in the data",)

    def batch(self, rows: int, length: int) -> Arrays:
        like = min(self._by_shape.values(), key=lambda each: abs(self.length_of(each[0]) - length))
        key = batch_kind(like[0])
        if key not in self._decks:
            self._decks[key] = self._deck(like)
        return joined([next(self._decks[key]) for _ in range(self.capacity.rows_for(rows))])

    def shape_probes(self) -> Mapping[CheckName, list[Probe]]:
        first, other = (self.batch(1, 1) for _ in range(2))
        probes = {CheckName.LOOK_ALIKES: look_alikes(first, other, self._varied(first))}
        sizes = [probe for axes in tied_axes(self.pool, self.free) for probe in self._sizes(axes)]
        return ({CheckName.LENGTHS: sizes} if self.free else {}) | probes

    def coverage_probes(self) -> tuple[list[Probe], str]:
        lengths = self.random.choice(list(map(self.length_of, self.pool)), _VALUE_PROBES).tolist()
        shares = cycle((0.4, 1))
        batches = (self.batch(_VALUE_ROWS, length) for length in lengths)
        probes = [Probe("mixed values", self._disturbed(each, next(shares))) for each in batches]
        if self.may_invent_text:
            probes += self._odd_texts()
        return probes, "rows whose values are mixed with those of other rows"

    def _odd_texts(self) -> Iterator[Probe]:
        tensors, _ = split_parameters(self.batch(1, 1))
        names = [name for name, array in tensors.items() if array.dtype.kind == "U"]
        keys = [name for name in names if self._is_key(name)]
        yield from self._changed_texts([name for name in names if name not in keys], are_keys=False)
        for key in keys:
            yield from self._changed_texts([key], are_keys=True)

    def _is_key(self, name: str) -> bool:
        arrays = (as_text(row[name]) for row in self.pool if name in row)
        return is_key([text for array in arrays for text in array.ravel().tolist()])

    def _changed_texts(self, names: Sequence[str], are_keys: bool) -> Iterator[Probe]:
        """A deployment may refuse a key that the data lacks, but may not answer it wrongly."""
        if not names:
            return
        for label, change in ODDITIES.items():
            inputs = self.batch(2, 1)
            changed = {
                n: np.vectorize(change)(inputs[n]) for n in names if inputs[n].dtype.kind == "U"
            }
            texts = [text for array in changed.values() for text in array.ravel().tolist()]
            if not kinds_of(texts) & set(self.limits.exclude):
                yield Probe(label, inputs | changed, optional=are_keys)

    def _deck(self, like: list[Arrays]) -> Iterator[Arrays]:
        """Yield rows of one shape for ever. Where those are few, others are made to fit."""
        rows = list(like)
        if len(rows) < _FEW_ROWS and self.free:
            sizes = {
                axis: like[0][axis[0]].shape[axis[1]] for axis in self.free if axis[0] in like[0]
            }
            fitted = (
                resized(row, sizes) for row in self.pool if batch_kind(row) != batch_kind(like[0])
            )
            others = [row for row in fitted if batch_kind(row) == batch_kind(like[0])][
                : 4 * _FEW_ROWS
            ]
            if others and self.takes(self.capacity.fill(others[0])):
                rows += others
        yield from rows
        disturbed = self.capacity.fill(self._disturbed(rows[0], 0.4))
        may_disturb = not self.keeps_rows and self.takes(disturbed)
        for row in cycle(rows):
            yield self._disturbed(row, 0.4) if may_disturb and len(rows) < 4 * _FEW_ROWS else row

    def _sizes(self, axes: Sequence[Axis]) -> Iterator[Probe]:
        name, axis = axes[0]
        rows = sorted((row for row in self.pool if name in row), key=lambda r: r[name].shape[axis])
        least, most = (rows[end][name].shape[axis] for end in (0, -1))
        beyond = _LONGEST_SEQUENCE if self.are_sequences else max(2 * most + 1, min(8 * most, 129))
        longest = self.limits.max_length or (max(beyond, most) if self.may_exceed else most)
        edges = (2**power + step for power in range(20) for step in (0, 1))
        sizes = {least, least - 1, most, most + 1, longest, *edges}
        sizes = {size for size in sizes if self.limits.min_length <= size <= longest}
        for size in sorted(sizes)[:: len(sizes) // (2 * _MAX_SIZES) + 1]:
            source = next((row for row in rows if row[name].shape[axis] >= size), rows[-1])
            inputs = resized(source, dict.fromkeys(axes, size))
            inputs = self._disturbed(inputs, 0.4) if size > most and not self.keeps_rows else inputs
            # Nothing shows that a deployment must take a size which no client sent.
            unseen = not (least <= size <= most or self.are_sequences or self.limits.max_length)
            label = f"{size} steps" if self.are_sequences else f"{name}[{axis}] {size}"
            yield Probe(label, self.capacity.fill(inputs), optional=unseen)

    def _varied(self, inputs: Arrays) -> list[str]:
        """The inputs that can change alone. Padded steps go with their shapes."""
        tensors, _ = split_parameters(inputs)
        return [n for n in tensors if SHAPES_SUFFIX not in n and n + SHAPES_SUFFIX not in inputs]

    def _disturbed(self, inputs: Arrays, share: float) -> Arrays:
        """Move numbers towards others in the pool's range, and leave masks and text as they are."""
        changed = dict(inputs)
        for name in (each for each in inputs if SHAPES_SUFFIX not in each):
            array = inputs[name]
            seen = None if is_text(array) else self._seen(name, array)
            if seen is None or not seen.size or domains.mask_domain(name, seen):
                continue
            if array.dtype.kind == "f":
                by_column = seen.shape[1] > 1
                domain = domains.float_domain(seen, by_column)
                shaped = array if by_column else array[..., None]
                changed[name] = domain.disturbed(shaped, share, self.random).reshape(array.shape)
            else:
                picks = self.random.integers(len(seen), size=array.shape)
                columns = np.arange(seen.shape[1]) if seen.shape[1] > 1 else 0
                swapped = self.random.random(array.shape) < share
                changed[name] = np.where(swapped, seen[picks, columns], array)
        return changed

    def _seen(self, name: str, like: Array) -> Array:
        """The pool's values of an input, in columns if its last axis is like a table's."""
        arrays = [row[name] for row in self.pool if name in row]
        width = like.shape[-1]
        is_table = width <= domains.MAX_COLUMNS and (name, like.ndim - 1) not in self.free
        is_table = is_table and like.ndim > 1 and all(a.shape[-1] == width for a in arrays)
        return np.concatenate([a.reshape(-1, width if is_table else 1)[:4096] for a in arrays])


def tied_axes(pool: Sequence[Arrays], free: Sequence[Axis]) -> list[list[Axis]]:
    """Group the free axes that have one size in every row, as a mask's and its ids' have."""
    groups = defaultdict(list)
    for name, axis in free:
        sizes = tuple(row[name].shape[axis] if name in row else None for row in pool)
        groups[sizes].append((name, axis))
    return [axes for sizes, axes in groups.items() if any(sizes)]
