"""How a task's examples become a deployment's tensors, and which other inputs it may be sent."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from tritonproof.runners import Runner
from tritonproof.tensors import Array, Arrays, Capacity

Random = np.random.Generator
# Whatever the task scores. Its str() is what a report shows and a golden file holds.
Prediction = Any
# For each float input, the least and the greatest value. Each broadcasts against a row.
Bounds = Mapping[str, tuple[Array, Array]]


@dataclass(frozen=True)
class EncodedRow:
    """One row of a batch. A long example makes several."""

    example: int
    size: int
    arrays: Arrays
    # What the task needs to turn outputs back into a prediction.
    detail: Any = None
    # Its place among its example's rows, which batching by length takes apart.
    part: int = 0


@dataclass(frozen=True)
class Probe:
    """A made-up request, and a few words on what is special about it."""

    label: str
    inputs: Arrays


@dataclass(frozen=True)
class BatchTraits:
    """What a batch is like, for finding what triggers a failure."""

    rows: int
    length: int
    padding: frozenset[str] = frozenset()
    unit: str = "tokens"


class InputSpace(ABC):
    """Seeded inputs that reach beyond any data. Each call gives rows that were not given before."""

    # The name of the check that `coverage_probes` make.
    coverage_check: ClassVar[str]

    @property
    @abstractmethod
    def max_length(self) -> int:
        """The length of the longest probe."""

    @property
    def longest_accepted(self) -> int | None:
        """The longest input that the deployment takes, or None if it states no limit."""
        return self.max_length

    @property
    def bounds(self) -> Bounds | None:
        """The range in which probes may be steered. None if they are not the model's own inputs."""
        return None

    @abstractmethod
    def batch(self, rows: int, length: int) -> Arrays:
        """Return distinct rows, as near to `length` as the deployment allows."""

    def varied_batch(self, rows: int, length: int) -> Arrays:
        """Return rows that differ in every input, for requests that may be merged."""
        return self.batch(rows, length)

    def rows_within(self, length: int, tokens: int) -> int:
        """Return how many rows of that length may share a probe of so many tokens."""
        return max(tokens // length, 2)

    @abstractmethod
    def shape_probes(self) -> Mapping[str, list[Probe]]:
        """Return probes by the name of their check. An empty list is ruled out by the limits."""

    @abstractmethod
    def coverage_probes(self) -> tuple[list[Probe], str]:
        """Return probes for the values that all earlier ones missed, and what that covers."""

    def table_probes(self, size: int, rows: Sequence[int]) -> list[Probe]:
        """Return probes that look up those rows of a table with `size` rows, if an input can."""
        return []

    def id_coverage(self, requests: Sequence[Arrays]) -> dict[str, tuple[int, int]]:
        """For each kind of id, count the distinct ones in these requests, and all that exist."""
        return {}


class Codec(Protocol):
    """How one deployment is spoken to: with token ids, say, or with raw text."""

    capacity: Capacity
    # Whether rows of unequal size can share a batch.
    can_pad: bool
    # Whether the server chooses the padding, so that its outputs may be longer than ours.
    server_pads: bool

    def encode(self, examples: Sequence[Any]) -> list[EncodedRow]:
        """Return the rows of all these examples."""

    def collate(self, rows: Sequence[EncodedRow]) -> Arrays:
        """Join rows into one request."""

    def significant(self, inputs: Arrays) -> Array:
        """Mark each [row, position] of the outputs that is not padding, or else each [row]."""

    def predict(
        self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Prediction:
        """Return an example's prediction from the outputs of its rows."""

    def adapt(self, runner: Runner) -> Runner:
        """Make a runner of the model's own tensors take and give the deployment's."""

    def space(self, random: Random) -> InputSpace:
        """Return the space that probes are drawn from."""

    def traits(self, inputs: Arrays) -> BatchTraits:
        """Describe a batch's size, length and padding."""

    def shrink(self, inputs: Arrays, fails: Callable[[Arrays], bool]) -> Arrays:
        """Return shorter rows that still fail."""

    def culprit(self, inputs: Arrays) -> str | None:
        """Return the value to blame, if a shrunk input is no more than one value."""
