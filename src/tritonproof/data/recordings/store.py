"""Keep a recording in a temporary file, so that memory does not grow with it."""

import pickle
import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from typing import Any, overload

from tritonproof.data.recordings.requests import RecordedRequest, Tensors
from tritonproof.errors import EnvironmentProblem, InputError

_UNEVEN = """
    SELECT example, sum(NOT is_response), sum(is_response) AS responses FROM step
    GROUP BY example HAVING responses NOT IN (0, sum(NOT is_response)) LIMIT 1
"""


@dataclass(frozen=True)
class RecordedStep:
    """The tensors of one request or one response, as a reader meets them."""

    # Counted from 0. The steps of a sequence share it, and need not follow one another.
    example: int
    where: str
    tensors: Tensors
    is_sequence: bool = False
    is_response: bool = False
    parameters: Mapping[str, Any] = field(default_factory=dict)


class StepStore:
    """The steps of a recording, in a database that is deleted when it is closed."""

    def __init__(self, steps: Iterable[RecordedStep]) -> None:
        self.count = 0
        # The names of all the tensors.
        self.names: set[str] = set()
        self.parameter_names: set[str] = set()
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        try:
            self._database.execute("CREATE TABLE step (example INTEGER, is_response, data BLOB)")
            self._database.execute("CREATE INDEX by_example ON step (example, is_response)")
            for step in steps:
                row = (step.example, step.is_response, pickle.dumps(step))
                self._database.execute("INSERT INTO step VALUES (?, ?, ?)", row)
                self.count = max(self.count, step.example + 1)
                self.names.update(step.tensors)
                self.parameter_names.update(step.parameters)
        except sqlite3.Error as error:
            raise EnvironmentProblem(
                f"Cannot keep the recorded requests in a temporary file: {error}. "
                "Point TMPDIR at a larger disk, or give --limit."
            ) from error
        for number, requests, responses in self._database.execute(_UNEVEN):
            raise InputError(
                f"{next(self.read(number, number + 1)).where}: the sequence has {requests:,} "
                f"requests and {responses:,} responses. They must match one for one."
            )

    def read(self, start: int, stop: int) -> Iterator[RecordedRequest]:
        """Yield the examples from `start` up to `stop`."""
        rows = self._database.execute(
            "SELECT data FROM step WHERE example >= ? AND example < ? "
            "ORDER BY example, is_response, rowid",
            (start, stop),
        )
        loaded = (pickle.loads(data) for (data,) in rows)
        for number, group in groupby(loaded, attrgetter("example")):
            steps = list(group)
            requests = [step.tensors for step in steps if not step.is_response]
            responses = [step.tensors for step in steps if step.is_response]
            first = steps[0]
            yield RecordedRequest(
                str(number + 1),
                first.where,
                requests,
                first.is_sequence,
                responses,
                first.parameters,
            )


@dataclass(frozen=True)
class Recording(Sequence[RecordedRequest]):
    """Some of a store's examples. Each is read when it is asked for."""

    store: StepStore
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
        return next(self.store.read(number, number + 1))

    def __iter__(self) -> Iterator[RecordedRequest]:
        if self.numbers.step == 1:
            return self.store.read(self.numbers.start, self.numbers.stop)
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process cannot reach the store, so it gets the examples themselves."""
        return list, (list(self),)
