"""What a served model must equal, and what a reference may offer beyond its answers.

There are two kinds. A `ModelReference` is the task's own model, and takes the model's tensors. An
`OpaqueReference` takes the very requests that the deployment does. `references` has them all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np

from tritonproof.core.constants import Constant
from tritonproof.core.deployment import TensorConnection
from tritonproof.core.generation import DecodingRules
from tritonproof.core.runner import Runner
from tritonproof.errors import RequestFailed
from tritonproof.tensors import Array, Arrays, Signature

# For each float input, the least and the greatest value. Each broadcasts against a row.
Bounds = Mapping[str, tuple[Array, Array]]
NEEDS_STATE = (
    "The deployment takes sequences. Name a factory as the reference, and say in a spec which of "
    "its outputs are its next inputs: 'state: {INPUT: OUTPUT}'."
)


@dataclass(frozen=True)
class RecordedAnswer:
    """The outputs that were recorded with one example, in the task's names."""

    example: Any
    # Its place in the file.
    where: str
    outputs: Arrays


@dataclass(frozen=True)
class Weight:
    """A matrix, kernel or table of one module."""

    module: str
    values: Array
    # Whether inputs pick its rows by id.
    is_table: bool


@dataclass(frozen=True)
class Aim:
    """An activation that one row should drive as far as it will go."""

    module: str
    sign: int
    # One unit of the module, or None for whichever goes furthest.
    unit: int | None = None
    # Whether it is the module's input that is meant, and not its output.
    entering: bool = False


class Modules(Protocol):
    """The inside of a model, which naming a wrong layer and aiming probes need."""

    def types(self) -> Mapping[str, str]:
        """Return the name of each module's class."""

    def weights(self) -> Iterator[Weight]:
        """Yield every weight that has two axes or more, with any adapter merged into it."""

    def outputs(self, inputs: Arrays, precision: str) -> Arrays:
        """Return the output of each module that ran once, in the order in which they finished."""

    def inputs(self, inputs: Arrays) -> list[Array]:
        """Return the float tensors that each module is given, such as pixels scaled on the way."""

    def at_boundaries(self, inputs: Arrays, boundaries: Sequence[str], precision: str) -> Arrays:
        """Return the tensors between the stages of a pipeline."""

    def steered_rows(
        self,
        draw: Callable[[int], Arrays],
        bounds: Bounds,
        aims: Sequence[Aim],
        random: np.random.Generator,
    ) -> Arrays:
        """Return rows that each drive an activation to an extreme. `draw` gives fresh rows."""


class TextScorer(Protocol):
    """A language model that generates text, and scores any tokens."""

    def generate(
        self, rules: DecodingRules, source: Arrays, stops: Callable[[list[int]], bool], count: int
    ) -> Arrays:
        """Return `count` samples as rows that are filled up with -1, and their seconds."""

    def score(self, rules: DecodingRules, precision: str, draw: int, inputs: Arrays) -> Arrays:
        """Return the logprobs of the wanted ids, and how each of the given tokens stands."""


class BaseReference(ABC):
    """What every reference has."""

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """Return the outputs for a batch, by name."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return what the report says of the reference."""

    @property
    def notes(self) -> list[str]:
        """What the report should say of how the reference has behaved."""
        return []

    @cached_property
    def cache_key(self) -> object:
        """All that decides the outputs besides the inputs, as JSON. With None, nothing is kept."""
        return None

    def release(self, keep: str | None = None) -> None:  # noqa: B027 (optional)
        """Free the memory and devices of every precision but `keep`. It may be run again later."""

    def inspect_modules(self) -> Modules | None:
        """Return the inside of the model."""
        return None

    def constants(self) -> Sequence[Constant]:
        """Return the numbers and strings in its source, if that is the user's own."""
        return ()

    def text_scorer(self) -> TextScorer | None:
        """Return the model as one that scores generated text."""
        return None

    def served_model(self) -> TensorConnection | None:
        """Return the connection to a reference that is a deployment too."""
        return None

    def changes_in(self, served: TensorConnection) -> dict[str, Any]:
        """Return how the config and the server of the model on trial differ from its own."""
        return {}


class ModelReference(BaseReference):
    """The task's own model. Its inputs and outputs are the model's, under the task's names."""

    # Whether it needs the very accelerators that the server holds, and so must run before it.
    needs_server_devices: ClassVar[bool] = False

    def run_at(self, inputs: Arrays, precision: str, draw: int) -> Arrays:
        """Run at another precision, so that the reference's own rounding can be measured.

        Each `draw` above 0 should round differently, as another honest kernel might. A reference
        that has one precision measures no rounding, and so is held to that precision's floor.
        """
        return self.run(inputs)

    def second_opinion(self) -> Runner | None:
        """Return another honest implementation. Where the two disagree, an input is undefined."""
        return None


class OpaqueReference(BaseReference):
    """A callable, a model's file or another deployment, which shows nothing but its outputs.

    It has one precision. Its tensors go by its own names, and `run` raises RequestFailed.
    """

    # What the report says runs it.
    runtime: str
    label: str
    revision: None = None
    # Nothing shows when it has changed, so its outputs are not kept from run to run.
    identity: None = None
    # What the verdict's own line must add.
    caveat: str | None = None
    # Its inputs and outputs, if it declares them.
    signature: Signature | None = None
    # Rows of inputs that came with it.
    examples: Arrays | None = None
    # Whether a deployment may give only some of its outputs.
    offers_choice = False
    takes_sequences = False
    # The columns of the table that it was fitted on, if it knows them.
    feature_names: Sequence[str] = ()
    # For those of them that hold categories as text, the ones that it knows.
    categories: Mapping[str, Sequence[str]] = {}
    # Its classes in order. They are empty if it predicts numbers, and None if that is unknown.
    class_names: Sequence[Any] | None = None
    # The outputs that are fed back as state. A deployment need not give them.
    state_outputs: frozenset[str] = frozenset()
    in_process = True
    # Whether an input that is out of range could harm its other clients.
    is_fragile = False

    @cached_property
    def warnings(self) -> list[str]:
        """The notes that a report shows about it."""
        return []

    def takes_parameter(self, name: str) -> bool:
        """Say whether it can be given this parameter of a request."""
        return False

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.label,
            "revision": None,
            "runtime": self.runtime,
            "device": "cpu",
            "tf32": "off",
        }


class NoReference(OpaqueReference):
    """Stands for the reference in a run that has none, such as one on a golden file alone."""

    runtime = "none"
    label = "no reference"

    def run(self, inputs: Arrays) -> Arrays:
        raise RequestFailed("there is no reference")

    def takes_parameter(self, name: str) -> bool:
        return True
