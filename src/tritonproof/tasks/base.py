"""What the rest of the package needs of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np

from tritonproof.data.records import Record
from tritonproof.errors import InputError
from tritonproof.files import fingerprint
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.runners import Runner
from tritonproof.runners.binding import Binding, Port, bind, signature_for
from tritonproof.spec import Spec
from tritonproof.spec.section import AnySection, parse_section
from tritonproof.tensors import Array, Arrays, Capacity, Signature

Random = np.random.Generator
# Whatever the task scores. Its str() is what a report shows and a golden file holds.
Prediction = Any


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
    label: str
    inputs: Arrays


@dataclass(frozen=True)
class BatchTraits:
    """What a batch is like, for finding what triggers a failure."""

    rows: int
    length: int
    padding: frozenset[str] = frozenset()
    unit: str = "tokens"


class InputSpace(Protocol):
    """Seeded inputs that reach beyond any data. Each call gives rows that were not given before."""

    # The name of the check that `coverage_probes` make.
    coverage_check: ClassVar[str]

    def batch(self, rows: int, length: int) -> Arrays:
        """Distinct rows, as near to `length` as the deployment allows."""

    def varied_batch(self, rows: int, length: int) -> Arrays:
        """Like `batch`, with rows that differ in every input, for requests that may be merged."""

    def shape_probes(self) -> Mapping[str, list[Probe]]:
        """By the name of the check. An empty list is a check that the limits rule out."""

    def coverage_probes(self) -> tuple[list[Probe], str]:
        """Probes for the values that all earlier ones missed, and what has then been covered."""

    @property
    def max_length(self) -> int: ...


class Codec(Protocol):
    """How one deployment is spoken to: with token ids, say, or with raw text."""

    capacity: Capacity
    # Whether rows of unequal size can share a batch.
    can_pad: bool
    # Whether the server chooses the padding, so that its outputs may be longer than ours.
    server_pads: bool

    def encode(self, examples: Sequence[Any]) -> list[EncodedRow]: ...

    def collate(self, rows: Sequence[EncodedRow]) -> Arrays: ...

    def significant(self, inputs: Arrays) -> Array:
        """True for each [row, position] of the outputs that is not padding; or for each [row]."""

    def predict(
        self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Prediction: ...

    def adapt(self, runner: Runner) -> Runner:
        """Make a runner of the task's own tensors speak this codec."""

    def space(self, random: Random) -> InputSpace: ...

    def traits(self, inputs: Arrays) -> BatchTraits: ...

    def shrink(self, inputs: Arrays, fails: Callable[[Arrays], bool]) -> Arrays:
        """Shorter rows that still fail."""

    def culprit(self, inputs: Arrays) -> str | None:
        """The value to blame, if a shrunk input is no more than one value."""


class Source(Protocol):
    """Where the torch model comes from."""

    label: str
    warnings: list[str]

    @property
    def revision(self) -> str | None: ...

    @property
    def identity(self) -> str | None:
        """A hash of all that decides the model's outputs. None where that cannot be known."""


class Task(ABC):
    """A model, and what its examples and predictions are."""

    name: ClassVar[str]
    # How it is spoken to: "tensors" in and out, or "generation" from prompts.
    kind: ClassVar[str]
    quality_metric: ClassVar[str]
    # The fields of a record that it reads.
    columns: tuple[str, ...] = ()

    checkpoint: Source

    @abstractmethod
    def __init__(self, checkpoint: Any, spec: Spec) -> None: ...

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        """Whether the model's own files imply this task."""
        return False

    @property
    def identity(self) -> str | None:
        return self.checkpoint.identity

    @abstractmethod
    def load(self, attention: str | None = None, precision: str = "fp32") -> Any:
        """A new copy of the torch module. It takes its inputs, and gives its outputs, by name."""

    @abstractmethod
    def skeleton(self) -> Any:
        """That module's structure, for which no weights need be read."""

    def save(self, folder: Path) -> None:
        """Write the model in the format of transformers, for another Python to load."""
        raise InputError(f"{self.checkpoint.label} is no transformers model. Use torch instead.")

    @abstractmethod
    def read_examples(self, records: Iterable[Record]) -> Sequence[Example]: ...

    @abstractmethod
    def sample_examples(self) -> Sequence[Example]: ...

    @abstractmethod
    def generated_examples(self, count: int, random: Random) -> Sequence[Example]: ...

    def score(self, example: Any, prediction: Prediction) -> dict[str, float]:
        """Metrics of one labelled example, from 0 to 1."""
        return {}

    def pooled_metrics(
        self, examples: Sequence[Any], predictions: Sequence[Prediction | None]
    ) -> dict[str, float]:
        """Those metrics of labelled examples that are not the mean of their scores."""
        return {}

    def agreement(
        self, examples: Sequence[Any], ours: Sequence[Prediction], theirs: Sequence[Prediction]
    ) -> dict[str, list[float]]:
        """Measures that need no labels. The first has a value for each example, from 0 to 1."""
        return {"agreement": [float(str(a) == str(b)) for a, b in zip(ours, theirs, strict=True)]}


class TensorTask(Task):
    kind = "tensors"

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    class_names: Mapping[str, Sequence[str]] = {}  # For each output whose last axis is classes.

    @abstractmethod
    def export_example(self) -> Arrays: ...

    @abstractmethod
    def codec(self, binding: Binding, examples: Sequence[Example]) -> Codec:
        """Return the codec through which these examples reach the bound deployment."""

    def model_outputs(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        """Return those outputs of the torch model that this deployment's are made from."""
        return self.outputs

    def ports(
        self, offered: Signature, name_map: Mapping[str, str]
    ) -> tuple[Sequence[Port], Sequence[Port]]:
        """Return the inputs and outputs through which to speak to this deployment."""
        return self.inputs, self.model_outputs(offered, name_map)

    def own_codec(self, examples: Sequence[Example]) -> Codec:
        """Return a codec for running the torch model with no deployment."""
        return self.codec(
            bind(self.inputs, self.outputs, signature_for(self.inputs, self.outputs), {}),
            examples,
        )


class PretrainedTask(Task):
    """One whose model transformers loads."""

    # The class that loads it, and the endings of the architectures that imply it.
    auto_class: ClassVar[str]
    architecture_suffixes: ClassVar[tuple[str, ...]] = ()

    checkpoint: Checkpoint

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        self.checkpoint = checkpoint
        self._spec = spec

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return any(name.endswith(cls.architecture_suffixes) for name in checkpoint.architectures)

    @property
    def identity(self) -> str | None:
        own = self.checkpoint.identity
        return own and fingerprint([own, self.auto_class])

    def load(self, attention: str | None = None, precision: str = "fp32") -> Any:
        return self.checkpoint.load(self.auto_class, attention, precision)

    def skeleton(self) -> Any:
        return self.checkpoint.skeleton(self.auto_class)

    def save(self, folder: Path) -> None:
        self.checkpoint.save(self.auto_class, folder)

    def _options(self, section: type[AnySection]) -> AnySection:
        return parse_section(section, self._spec.task_options, self._spec.origin, ("task_options",))
