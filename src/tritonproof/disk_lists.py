"""Lists that would be too large for memory: one kept on disk, and a lazy selection from one."""

import os
import pickle
import tempfile
import weakref
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

from tritonproof.files import cache_folder

Item = TypeVar("Item")

MOST_IN_MEMORY = 8192
_MOST_BYTES_IN_MEMORY = 64 << 20
_PAGE_ITEMS = 256
# A whole page is unpacked for each item that is read out of order.
_PAGE_BYTES = 256 << 10
# This many items show how large the others are.
_SAMPLE_ITEMS = 16


class Spool(Sequence[Item]):
    """A list that can only grow, kept in a temporary file with one page of it in memory."""

    def __init__(self) -> None:
        # The file has no name, so not even a killed process leaves it behind.
        self._file = tempfile.TemporaryFile(dir=cache_folder("scratch"))  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # Where each page starts, as an index and in the file. The last entries mark the end.
        self._starts = [0]
        self._offsets = [0]
        self._page_items = _SAMPLE_ITEMS
        self._loaded: tuple[int, list[Item]] = (-1, [])

    def extend(self, items: Iterable[Item]) -> None:
        """Add items at the end."""
        rest = iter(items)
        while page := list(islice(rest, self._page_items)):
            pickled = pickle.dumps(page)
            self._page_items = min(max(len(page) * _PAGE_BYTES // len(pickled), 1), _PAGE_ITEMS)
            size = self._file.write(zlib.compress(pickled, 1))
            self._starts.append(len(self) + len(page))
            self._offsets.append(self._offsets[-1] + size)
        self._file.flush()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        found = range(len(self))[index]
        if isinstance(found, range):
            return [self[each] for each in found]
        number = bisect_right(self._starts, found) - 1
        return self._page(number)[found - self._starts[number]]

    def __iter__(self) -> Iterator[Item]:
        for number in range(len(self._starts) - 1):
            yield from self._page(number)

    def _page(self, number: int) -> list[Item]:
        if self._loaded[0] != number:
            start, end = self._offsets[number : number + 2]
            packed = os.pread(self._file.fileno(), end - start, start)
            self._loaded = (number, pickle.loads(zlib.decompress(packed)))
        return self._loaded[1]


def spooled(items: Iterable[Item]) -> Sequence[Item]:
    """Return the items as a list, or as a Spool if they are many or large."""
    rest = iter(items)
    first = list(islice(rest, _PAGE_ITEMS))
    most = MOST_IN_MEMORY
    if len(first) == _PAGE_ITEMS:
        size = len(pickle.dumps(first[:_SAMPLE_ITEMS])) / _SAMPLE_ITEMS
        most = min(most, int(_MOST_BYTES_IN_MEMORY / size))
    first += islice(rest, max(most - len(first), 0))
    if len(first) < most:
        return first
    spool: Spool[Item] = Spool()
    spool.extend(chain(first, rest))
    return spool


class Selection(Sequence[Item]):
    """The items of another sequence at some indices, each read only when it is asked for."""

    def __init__(self, items: Sequence[Item], indices: Sequence[int]) -> None:
        self._items = items
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        found = self._indices[index]
        return Selection(self._items, found) if isinstance(index, slice) else self._items[found]

    def __iter__(self) -> Iterator[Item]:
        return map(self._items.__getitem__, self._indices)


def first_of(items: Sequence[Item], count: int | None) -> Sequence[Item]:
    """Return the first items, or all if `count` is None. Those of a Spool stay on disk."""
    if isinstance(items, Spool):
        return Selection(items, range(len(items))[:count])
    return items[:count]
