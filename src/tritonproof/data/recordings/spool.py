"""Keep a recording in a temporary file, so that memory does not grow with it."""

import pickle
import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, overload

from tritonproof.data.recordings.requests import RecordedRequest, Tensors
from tritonproof.errors import EnvironmentProblem

_READ_AT_ONCE = 64


@dataclass(frozen=True)
class RecordedStep:
    """The tensors of one request or one response, as a reader meets them."""

    # Counted from 0. The steps of a sequence share it, and need not follow one another.
    example: int
    where: str
    tensors: Tensors
    is_sequence: bool = False
    is_response: bool = False


class Spool:
    """The steps of a recording, in a database that is deleted when it is closed."""

    def __init__(self, steps: Iterable[RecordedStep]) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        try:
            self._database.execute("CREATE TABLE step (example INTEGER, data BLOB)")
            self._database.execute("CREATE INDEX by_example ON step (example)")
            for step in steps:
                row = (step.example, pickle.dumps(step))
                self._database.execute("INSERT INTO step VALUES (?, ?)", row)
        except sqlite3.Error as error:
            raise EnvironmentProblem(
                f"Cannot keep the recorded requests in a temporary file: {error}. "
                "Point TMPDIR at a larger disk, or give --limit."
            ) from error
        [(last,)] = self._database.execute("SELECT max(example) FROM step")
        self.count = 0 if last is None else last + 1

    def read(self, start: int, stop: int) -> Iterator[RecordedRequest]:
        """Yield the examples from `start` up to `stop`."""
        query = "SELECT data FROM step WHERE example >= ? AND example < ? ORDER BY example, rowid"
        rows = self._database.execute(query, (start, stop)).fetchall()
        for number, group in groupby((pickle.loads(data) for (data,) in rows), _example_of):
            first, *_ = steps = list(group)
            requests, responses = (
                [step.tensors for step in steps if step.is_response == side]
                for side in (False, True)
            )
            yield RecordedRequest(
                str(number + 1), first.where, requests, first.is_sequence, responses
            )


def _example_of(step: RecordedStep) -> int:
    return step.example


@dataclass(frozen=True)
class Recording(Sequence[RecordedRequest]):
    """Some of a spool's examples. Each is read when it is asked for."""

    spool: Spool
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, index: int) -> RecordedRequest: ...

    @overload
    def __getitem__(self, index: slice) -> "Recording": ...

    def __getitem__(self, index: int | slice) -> "RecordedRequest | Recording":
        if isinstance(index, slice):
            return replace(self, numbers=self.numbers[index])
        number = self.numbers[index]
        return next(self.spool.read(number, number + 1))

    def __iter__(self) -> Iterator[RecordedRequest]:
        size = _READ_AT_ONCE if self.numbers.step == 1 else 1
        for start in self.numbers[::size]:
            yield from self.spool.read(start, min(start + size, self.numbers[-1] + 1))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process cannot reach the spool, so it gets the examples themselves."""
        return list, (list(self),)
