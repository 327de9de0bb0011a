"""Anything that runs a model, from named arrays to named arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tritonproof.tensors import Arrays, Signature, joined, row_count, stacked_padded, take_rows

# This bounds memory whatever the server's batch limit, and stays inside the CPU's cache.
_SLICE_VALUES = 1024


class Runner(Protocol):
    """Anything that can run a model on a batch."""

    def run(self, inputs: Arrays) -> Arrays:
        """Return the outputs by name, or raise RequestFailed if the model cannot answer."""


class DeclaredRunner(Runner, Protocol):
    """A runner that declares what it takes and gives."""

    @property
    def signature(self) -> Signature: ...


@dataclass(frozen=True)
class FunctionRunner:
    """A plain function in the place of a runner."""

    function: Callable[[Arrays], Arrays]

    def run(self, inputs: Arrays) -> Arrays:
        return self.function(inputs)


@dataclass(frozen=True)
class EachRowAlone:
    """A runner that gives another one row at a time, so that nothing is ever padded."""

    inner: Runner

    def run(self, inputs: Arrays) -> Arrays:
        rows = [self.inner.run(take_rows(inputs, [row])) for row in range(row_count(inputs))]
        return {name: stacked_padded([row[name][0, ...] for row in rows]) for name in rows[0]}


@dataclass(frozen=True)
class InSlices:
    """A runner that cuts a large batch into slices, and runs each distinct row of it once.

    It is only for a model whose rows are independent.
    """

    inner: Runner
    # The rows in a slice. Unless given, it follows from their size.
    rows: int | None = None

    def run(self, inputs: Arrays) -> Arrays:
        widest = max(array[:1].size for array in inputs.values())
        step = self.rows or max(_SLICE_VALUES // max(widest, 1), 1)
        if row_count(inputs) <= step:
            return self.inner.run(inputs)
        keys = [
            tuple(array[row : row + 1].tobytes() for array in inputs.values())
            for row in range(row_count(inputs))
        ]
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        distinct = take_rows(inputs, list({key: row for row, key in enumerate(keys)}.values()))
        parts = [
            self.inner.run({name: array[start : start + step] for name, array in distinct.items()})
            for start in range(0, len(places), step)
        ]
        return take_rows(joined(parts), [places[key] for key in keys])
