"""Edits of an array of numbers: a value in each column in turn, gaps, and new categories."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tritonproof.core.constants import shown_number
from tritonproof.tasks.codec import Random
from tritonproof.tasks.edits.base import Ask, Edit, Editor
from tritonproof.tensors import Array, Arrays, storable

MISSING = "missing-values"
UNSEEN = "unseen-values"
# A larger constant is a mask or a sentinel, and would only test overflow.
_LARGEST = 1e7
# Far above rounding, and near enough that nothing else lies between.
_STEP = 1e-3
_MOST_COLUMNS = 64
_MOST_CATEGORIES = 32
_SHARE_OF_CELLS = 0.1


@dataclass(frozen=True)
class NumberEditor(Editor):
    """Edits one input, which is a table if its last axis holds columns."""

    name: str
    # Plain requests, and the input's values in them: [row, column], with one column if no table.
    requests: Sequence[Arrays]
    seen: Array
    is_table: bool
    # Repeats a request's rows to as near that many as one request takes.
    grow: Callable[[Arrays, int], Arrays]
    ask: Ask
    # Whether values may leave the range of those that were seen.
    may_exceed: bool
    random: Random

    def for_value(self, value: float) -> Iterator[Edit]:
        if abs(value) > _LARGEST:
            return
        step = 1 if self._are_whole.all() else max(abs(value), _STEP) * _STEP
        # A clip shows only well past its bound.
        ranks = {value - step: 2, value + step: 2, value: 1}
        ranks |= {value + sign * max(abs(value) // 2, 300 * step): 1 for sign in (1, -1)}
        for each, rank in ranks.items():
            columns = self._columns_for(each)
            is_new = any(each < self._low[c] or each > self._high[c] for c in columns)
            phrase = f"the value {shown_number(each)} in '{self.name}'"
            values = dict.fromkeys(columns, each)
            yield from self._edits(phrase, values, rank, UNSEEN if is_new else None)

    def absences(self) -> Iterator[Edit]:
        if not self.may_exceed:
            return
        yield Edit(f"only zeros in '{self.name}'", partial(self._filled, 0), 0, True, kind=UNSEEN)
        if not self.is_table:
            return
        columns = range(self.seen.shape[1])
        new = {c: self._high[c] + 1 for c in columns if self._are_categories[c]}
        new = {c: value for c, value in new.items() if self._fits_type(value)}
        yield from self._edits(f"a category that the data lacks in '{self.name}'", new, 0, UNSEEN)
        if self.seen.dtype.kind == "f" and self._takes_missing_cells:
            phrase = f"a missing cell (NaN) in '{self.name}'"
            # Which branch a gap takes depends on the rest of its row, so each gets several.
            for _ in range(3):
                yield from self._edits(phrase, dict.fromkeys(columns, np.nan), 0, MISSING)
            yield Edit(phrase, partial(self._filled, np.nan), kind=MISSING)

    @cached_property
    def _low(self) -> Array:
        return np.fmin.reduce(self.seen.astype(float))

    @cached_property
    def _high(self) -> Array:
        return np.fmax.reduce(self.seen.astype(float))

    @cached_property
    def _are_whole(self) -> Array:
        """A column of whole numbers may hold categories, which have nothing between them."""
        return (np.nan_to_num(self.seen) % 1 == 0).all(axis=0)

    @cached_property
    def _are_categories(self) -> Array:
        """Two values are a flag, which has no third."""
        counts = np.array([len(np.unique(column[column == column])) for column in self.seen.T])
        return self._are_whole & (counts > 2) & (counts <= _MOST_CATEGORIES)

    @cached_property
    def _takes_missing_cells(self) -> bool:
        """A network may swallow a NaN by accident, and then gives all such rows one answer."""

        def answers(requests: Sequence[Arrays]) -> set[bytes]:
            given = filter(None, map(self.ask, requests))
            return {b"".join(storable(a).tobytes() for a in each.values()) for each in given}

        with_gaps = []
        for number, request in enumerate(self.requests):
            array = request[self.name].copy()
            array.reshape(-1, self.seen.shape[1])[:, number % self.seen.shape[1]] = np.nan
            with_gaps.append(request | {self.name: array})
        distinct = len(answers(with_gaps))
        return distinct > 1 or (distinct == 1 and bool(np.isnan(self.seen).any()))

    def _fits_type(self, value: float) -> bool:
        kind = self.seen.dtype
        limits = np.finfo(kind) if kind.kind == "f" else np.iinfo(kind)
        return bool(float(limits.min) <= value <= float(limits.max))

    def _columns_for(self, value: float) -> list[int]:
        fits = ~self._are_whole | (value == int(value) and (value >= 0 or self._low < 0))
        is_flag = self._are_whole & (self._low >= 0) & (self._high <= 1)
        is_inside = (self._low <= value) & (value <= self._high)
        fits = fits & (is_inside | (self.may_exceed & ~is_flag))
        return np.flatnonzero(fits).tolist() if self._fits_type(value) else []

    def _edits(
        self, phrase: str, values: dict[int, float], rank: int, kind: str | None
    ) -> Iterator[Edit]:
        """Give each column its value in a row of its own, with as many rows to a request as fit."""
        columns = self.random.permutation(list(values))[:_MOST_COLUMNS].tolist()
        rows = self._table(self.grow(self.requests[0], len(columns) or 1))
        for start in range(0, len(columns), len(rows)):
            cells = {column: values[column] for column in columns[start : start + len(rows)]}
            seed = int(self.random.integers(2**32))
            apply = (
                partial(self._with_cells, cells)
                if self.is_table
                else partial(self._sown, cells[0], seed)
            )
            yield Edit(phrase, apply, rank, optional=kind == UNSEEN, kind=kind)

    def _table(self, request: Arrays) -> Array:
        return request[self.name].reshape(-1, self.seen.shape[1])

    def _with_cells(self, cells: dict[int, float], request: Arrays) -> Arrays | None:
        if self.name not in request:
            return None
        changed = self._placed(cells, request)
        if len(cells) == 1 or self.ask(changed):
            return changed
        # One row that the reference refuses would cost all the others.
        taken = {c: v for c, v in cells.items() if self.ask(self._placed({c: v}, request))}
        return self._placed(taken, request) if taken else None

    def _placed(self, cells: dict[int, float], request: Arrays) -> Arrays:
        grown = self.grow(request, max(len(cells), len(self._table(request))))
        table = self._table(grown).copy()
        for row, (column, value) in enumerate(cells.items()):
            table[row :: len(cells), column] = value
        return grown | {self.name: table.reshape(grown[self.name].shape)}

    def _sown(self, value: float, seed: int, request: Arrays) -> Arrays | None:
        if self.name not in request or not request[self.name].size:
            return None
        array = request[self.name].copy()
        count = int(array.size * _SHARE_OF_CELLS) + 1
        array.flat[np.random.default_rng(seed).integers(array.size, size=count)] = value
        return request | {self.name: array}

    def _filled(self, value: float, request: Arrays) -> Arrays | None:
        if self.name not in request or request[self.name].dtype.kind != "f":
            return None
        return request | {self.name: np.full_like(request[self.name], value)}
