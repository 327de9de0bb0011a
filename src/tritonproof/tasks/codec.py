"""How a task's examples become a deployment's tensors, and which other inputs it may be sent."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.core.reference import Bounds
from tritonproof.core.results import Unaccounted
from tritonproof.core.runner import EachRowAlone, Runner
from tritonproof.tasks.edits.base import Ask, Editor
from tritonproof.tensors import Array, Arrays, Capacity, describe_array, row_count

Random = np.random.Generator
# Whatever the task scores. Its str() is what a report shows and a golden file holds.
Prediction = Any
Item = TypeVar("Item")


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
    # Whether it came with its example's other rows in one request, and must be sent that way.
    whole_request: bool = False


@dataclass(frozen=True)
class Probe:
    """A made-up request, and a few words on what is special about it."""

    label: str
    inputs: Arrays
    # True if nothing shows that the deployment must take it. It is dropped if that refuses it.
    optional: bool = False


@dataclass(frozen=True)
class OptionProbes:
    """Requests that vary what a client may leave out."""

    # Those in one group differ in one optional input, or in their parameters.
    groups: Sequence[Sequence[Arrays]] = ()
    # What could not be sent.
    unsent: Sequence[Unaccounted] = ()


@dataclass(frozen=True)
class BatchTraits:
    """What a batch is like, for finding what triggers a failure."""

    rows: int
    length: int
    padding: frozenset[str] = frozenset()
    unit: str = "tokens"
    # The kinds of raw input among its rows, as `limits.exclude` names them.
    kinds: frozenset[str] = frozenset()
    # Whether it is raw text, whose rows of unlike length the server pads as it likes.
    is_text: bool = False


class InputSpace(ABC):
    """Seeded inputs that reach beyond any data. Each call gives rows that were not given before."""

    # The name of the check that `coverage_probes` make.
    coverage_check = CheckName.VALUES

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

    def full_batch(self, rows: int) -> Arrays:
        """Return that many rows of the greatest length."""
        return self.batch(rows, self.max_length)

    def telling_batch(self) -> Arrays:
        """Return a request on which the honest ways to prepare an input differ."""
        return self.varied_batch(1, self.max_length)

    def rely_on_audit(self, table_sizes: Collection[int]) -> None:  # noqa: B027 (optional)
        """Be told, before any draw, that the served tables of these sizes hold the right values."""

    def rows_within(self, length: int, tokens: int) -> int:
        """Return how many rows of that length may share a probe of so many tokens."""
        return max(tokens // length, 2)

    @abstractmethod
    def shape_probes(self) -> Mapping[CheckName, list[Probe]]:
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

    @property
    def gaps(self) -> Sequence[str]:
        """What these probes leave untested, as phrases for the report."""
        return ()


def excluded_inputs(excluded: Collection[str]) -> list[str]:
    """Return the gap that `limits.exclude` leaves in a space, if it excludes anything."""
    kinds = ", ".join(sorted(excluded))
    return [f"the inputs that the limits exclude ({kinds})"] if kinds else []


class Codec(ABC):
    """How one deployment is spoken to: with token ids, say, or with raw text."""

    capacity: Capacity
    # Whether rows of unequal size can share a batch.
    can_pad = False
    # Whether the server chooses the padding, so that its outputs may be longer than ours.
    server_pads = False
    # Whether `adapt` pads the rows of a request. A reference then takes each of them alone.
    pads_rows = False

    @abstractmethod
    def encode(self, examples: Sequence[Any]) -> list[EncodedRow]:
        """Return the rows of all these examples."""

    def collate(self, rows: Sequence[EncodedRow]) -> Arrays:
        """Join rows into one request."""
        return self.capacity.fill(stacked([row.arrays for row in rows]))

    def significant(self, inputs: Arrays) -> Array:
        """Mark each [row, position] of the outputs that is not padding, or else each [row]."""
        return np.ones(row_count(inputs), bool)

    @abstractmethod
    def predict(
        self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Prediction:
        """Return an example's prediction from the outputs of its rows."""

    def adapt(self, runner: Runner) -> Runner:
        """Make a runner of the model's own tensors take and give the deployment's."""
        return runner

    def as_reference(self, runner: Runner) -> Runner:
        """Return what `adapt` does, but as the model's library answers: each example alone."""
        return EachRowAlone(self.adapt(runner)) if self.pads_rows else self.adapt(runner)

    @abstractmethod
    def space(self, random: Random) -> InputSpace:
        """Return the space that probes are drawn from."""

    def space_like(self, requests: Sequence[Arrays], random: Random) -> InputSpace:
        """Return a space that draws on these, for a model that finds nothing in made-up input."""
        return self.space(random)

    def editors(self, requests: Sequence[Arrays], ask: Ask, random: Random) -> Sequence[Editor]:
        """Return what changes these plain requests, each of one example, into further probes."""
        return ()

    def option_probes(self, space: InputSpace) -> OptionProbes:
        """Return the requests that vary optional inputs and parameters."""
        return OptionProbes()

    def column_names(self) -> Mapping[str, Sequence[str]]:
        """Return the columns of each input that holds several of a table's."""
        return {}

    def neighbours(self, inputs: Arrays) -> Iterator[tuple[Arrays, Arrays]]:
        """Yield pairs of requests that lie barely to either side of this one, the nearest first.

        A box that the reference gives for only one of a pair is at a near-tie.
        """
        return iter(())

    def carries_parameter(self, name: str) -> bool:
        """Say whether a recorded request's parameter goes to both sides."""
        return False

    @abstractmethod
    def traits(self, inputs: Arrays) -> BatchTraits:
        """Describe a batch's size, length and padding."""

    def shrink(self, inputs: Arrays, fails: Callable[[Arrays], bool]) -> Arrays:
        """Return shorter rows that still fail."""
        longest = self.traits(inputs).length
        if self.shortened(inputs, longest) is None:
            return inputs

        def cut(length: int) -> Arrays:
            return (length < longest and self.shortened(inputs, length)) or inputs

        return cut(bisect_left(range(longest), True, lo=1, key=lambda length: fails(cut(length))))

    def shortened(self, inputs: Arrays, length: int) -> Arrays | None:
        """Return the request with its rows cut to that length, if they can be cut."""
        return None

    def described(self, inputs: Arrays) -> str:
        """Return a request in a few words, for a report."""
        return ", ".join(f"{name} {describe_array(array)}" for name, array in inputs.items())

    def culprit(self, inputs: Arrays) -> str | None:
        """Return the value to blame, if a shrunk input is no more than one value."""
        return None

    def completed(self, recorded: Arrays) -> Arrays:
        """Add to a recorded request what the reference needs and the deployment does not take."""
        return recorded

    def is_approximate(self, inputs: Arrays) -> bool:
        """Say whether the user lets the deployment prepare this request in a way of its own."""
        return False

    def compare_prepared(self, inputs: Arrays, tensors: Arrays) -> dict[str, str | None]:
        """Find, among the tensors that a step is given, those that were prepared from the request.

        Each maps to None if it is right, and else to what the step that made it does wrongly.
        """
        return {}


def _from_inner(name: str) -> Any:
    return property(attrgetter(f"inner.{name}"))


@dataclass
class CodecWrapper(Codec):
    """A codec that is another in all but what a subclass changes."""

    inner: Codec

    capacity = _from_inner("capacity")
    can_pad = _from_inner("can_pad")
    server_pads = _from_inner("server_pads")
    pads_rows = _from_inner("pads_rows")
    encode = _from_inner("encode")
    collate = _from_inner("collate")
    significant = _from_inner("significant")
    predict = _from_inner("predict")
    adapt = _from_inner("adapt")
    space = _from_inner("space")
    space_like = _from_inner("space_like")
    editors = _from_inner("editors")
    option_probes = _from_inner("option_probes")
    neighbours = _from_inner("neighbours")
    carries_parameter = _from_inner("carries_parameter")
    traits = _from_inner("traits")
    shrink = _from_inner("shrink")
    described = _from_inner("described")
    culprit = _from_inner("culprit")
    completed = _from_inner("completed")
    is_approximate = _from_inner("is_approximate")
    compare_prepared = _from_inner("compare_prepared")


def stacked(rows: Sequence[Arrays]) -> Arrays:
    """Join rows of equal shapes into a batch."""
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def one_of(items: Sequence[Item], random: Random) -> Item:
    """Return any one of the items. NumPy's own choice would turn them into an array."""
    return items[int(random.integers(len(items)))]
