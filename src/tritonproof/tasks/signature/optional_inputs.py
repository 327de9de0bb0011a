"""Requests that give each optional input and each recorded parameter in turn, and leave it out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np

from tritonproof.core.binding import Binding
from tritonproof.core.results import Unaccounted
from tritonproof.core.runner import Runner
from tritonproof.errors import RequestFailed
from tritonproof.tasks.codec import OptionProbes
from tritonproof.tensors import (
    DYNAMIC,
    FLOAT_TYPES,
    Array,
    Arrays,
    TensorInfo,
    numpy_type,
    row_count,
    split_parameters,
    storable,
    with_parameters,
)

_MOST_VALUES = 6
# Temperatures, thresholds, counts and switches are in these ranges.
_FLOATS = (0.5, 2.0, 0.9, 3.0, 0.25)
_INTEGERS = (1, 2, 3, 5, 0)


@dataclass(frozen=True)
class OptionSearch:
    """Finds values that the reference takes for what a client may send or leave out."""

    binding: Binding
    reference: Runner
    # Recorded rows, each a batch of one.
    pool: Sequence[Arrays]
    # The inputs that only one side declares.
    unshared: Sequence[str]
    # A function may swallow any keyword, so only a change in its answer shows that it knows one.
    needs_effect: bool

    def probes(self, rows: Sequence[Arrays]) -> OptionProbes:
        """Return variations of these requests, which have one shape."""
        groups = []
        unsent = [
            Unaccounted(name, "an optional input that only one side has") for name in self.unshared
        ]
        for name, info in self.binding.inputs.items():
            if not info.optional or name in (*self.unshared, *self.binding.ignored):
                continue
            requests = self._with_input(name, info, rows)
            groups.append(requests)
            if not requests and not any(name in row for row in self.pool):
                why = "an optional input, for which no value is known that the reference takes"
                unsent.append(Unaccounted(name, why))
        groups.append(self._with_parameters(rows))
        return OptionProbes([each for each in groups if each], unsent)

    def _with_input(self, name: str, info: TensorInfo, rows: Sequence[Arrays]) -> list[Arrays]:
        if self.binding.signature.has_steps:
            return []
        plain = [{own: array for own, array in row.items() if own != name} for row in rows]
        given = []
        has_effect = False
        for value, row in zip(self._values(name, info, rows[0]), cycle(plain)):
            request = row | {name: np.repeat(value, row_count(row), axis=0)}
            if (answer := self._answer(request)) is not None:
                given.append(request)
                has_effect |= answer != self._answer(row)
        if not given or (self.needs_effect and not has_effect):
            return []
        return given[:_MOST_VALUES] + [row for row in plain[:2] if self._answer(row) is not None]

    def _values(self, name: str, info: TensorInfo, like: Arrays) -> Iterator[Array]:
        recorded = {repr(row[name].tolist()): row[name] for row in self.pool if name in row}
        yield from list(recorded.values())[: _MOST_VALUES // 2]
        if info.datatype == "BYTES":
            return
        numbers = _FLOATS if info.datatype in FLOAT_TYPES else _INTEGERS
        # A free axis may be a list of any length, or go with another input, as a mask does.
        sizes = {1}
        if DYNAMIC in info.shape[1:]:
            sizes |= {array.shape[-1] for array in like.values() if array.ndim == len(info.shape)}
        for size in sorted(sizes, reverse=True):
            shape = [1, *(size if each == DYNAMIC else each for each in info.shape[1:])]
            for number in (1, 0) if info.datatype == "BOOL" else numbers:
                yield np.full(shape, number, numpy_type(info.datatype))

    def _with_parameters(self, rows: Sequence[Arrays]) -> list[Arrays]:
        recorded: dict[str, Mapping[str, Any]] = {}
        for row in self.pool:
            _, parameters = split_parameters(row)
            recorded[repr(parameters)] = parameters
        if not any(recorded.values()):
            return []
        chosen = [*list(recorded.values())[:_MOST_VALUES], {}]
        requests = (with_parameters(row, each) for each, row in zip(chosen, cycle(rows)))
        return [each for each in requests if self._answer(each) is not None]

    def _answer(self, request: Arrays) -> list[bytes] | None:
        try:
            return [storable(array).tobytes() for array in self.reference.run(request).values()]
        except RequestFailed:
            return None
