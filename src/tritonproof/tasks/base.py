"""What the rest of the package needs of a task."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from tritonproof.data.records import Record
from tritonproof.runners import Runner
from tritonproof.runners.binding import Binding, Port
from tritonproof.spec import Spec
from tritonproof.tasks.checkpoint import Checkpoint
from tritonproof.tensors import Array, Arrays, Capacity, Signature

Random = np.random.Generator


class Example(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def labelled(self) -> bool: ...

    @property
    def cluster(self) -> str:
        """Examples that share this are not independent of one another."""

    @property
    def summary(self) -> str: ...


@dataclass(frozen=True)
class Row:
    """One row of a batch. A long example makes several."""

    example: int
    size: int
    arrays: Arrays
    # What the task needs to turn outputs back into a prediction.
    detail: Any = None


@dataclass(frozen=True)
class Probe:
    label: str
    inputs: Arrays


@dataclass(frozen=True)
class Traits:
    """What a batch is like, for finding what triggers a failure."""

    rows: int
    length: int
    padding: frozenset[str] = frozenset()


class InputSpace(Protocol):
    """Seeded inputs that reach beyond any data. Each call gives rows that were not given before."""

    def batch(self, rows: int, length: int) -> Arrays:
        """Distinct rows, as near to `length` as the deployment allows."""

    def crowd(self, rows: int, length: int) -> Arrays:
        """Like `batch`, with rows that differ in every input, for requests that may be merged."""

    def shape_probes(self) -> Mapping[str, list[Probe]]:
        """By the name of the check. An empty list is a check that the limits rule out."""

    def coverage_probes(self) -> tuple[list[Probe], str]:
        """Probes for the values that all earlier ones missed, and what has then been covered."""

    @property
    def max_length(self) -> int: ...


class Form(Protocol):
    """How one deployment is spoken to: with token ids, say, or with raw text."""

    capacity: Capacity
    # Whether rows of unequal size can share a batch.
    can_pad: bool
    # Whether the server chooses the padding, so that its outputs may be longer than ours.
    server_pads: bool

    def encode(self, examples: Sequence[Any]) -> list[Row]: ...

    def collate(self, rows: Sequence[Row]) -> Arrays: ...

    def significant(self, inputs: Arrays) -> Array:
        """True for each [row, position] of the outputs that is not padding."""

    def predict(self, example: Any, rows: Sequence[Row], outputs: Sequence[Arrays]) -> str: ...

    def adapt(self, runner: Runner) -> Runner:
        """Make a runner of the task's own tensors speak this form."""

    def space(self, random: Random) -> InputSpace: ...

    def traits(self, inputs: Arrays) -> Traits: ...

    def shrink(self, inputs: Arrays, fails: Callable[[Arrays], bool]) -> Arrays:
        """Shorter rows that still fail."""

    def culprit(self, inputs: Arrays) -> str | None:
        """The value to blame, if a shrunk input is no more than one value."""


class Task(Protocol):
    name: ClassVar[str]
    # The transformers class that loads it, and the ending of the architectures that imply it.
    auto_class: ClassVar[str]
    architecture_suffix: ClassVar[str]
    quality_metric: ClassVar[str]
    axes: ClassVar[tuple[str, ...]]

    checkpoint: Checkpoint
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None: ...

    def export_example(self) -> Arrays: ...

    def read_examples(self, records: Iterable[Record]) -> Sequence[Example]: ...

    def sample_examples(self) -> Sequence[Example]: ...

    def generated_examples(self, count: int, random: Random) -> Sequence[Example]: ...

    def ports(
        self, offered: Signature, name_map: Mapping[str, str]
    ) -> tuple[Sequence[Port], Sequence[Port]]:
        """The inputs and outputs through which to speak to this deployment."""

    def form(self, binding: Binding) -> Form: ...

    def score(self, example: Any, prediction: str) -> dict[str, float]:
        """Metrics of one labelled example, from 0 to 1."""
