"""What a validation needs of a task: its examples, how they are sent, and its metrics."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol, runtime_checkable

from tritonproof.core.as_deployed import AsDeployed
from tritonproof.core.binding import Binding, Port, bind, signature_for
from tritonproof.core.deployment import Purpose
from tritonproof.core.results import Unaccounted
from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.data.records import Record
from tritonproof.errors import InputError
from tritonproof.tasks.codec import Codec, Prediction, Random
from tritonproof.tasks.finishing.classes import ClassOutputs
from tritonproof.tensors import FLOAT_TYPES, NUMBER_TYPES, Array, Arrays, Signature, alternatives_in


class Example(Protocol):
    """One item of the user's data."""

    @property
    def id(self) -> str: ...

    @property
    def labelled(self) -> bool:
        """Whether it has a right answer to be scored against."""

    @property
    def cluster(self) -> str:
        """Examples that share this are not independent of one another."""

    @property
    def summary(self) -> str:
        """What a report shows of it."""


@runtime_checkable
class GivenRequest(Protocol):
    """An example that is a request already, so a reference that refuses it is not at fault."""

    def refusal(self, error: Exception) -> InputError:
        """Return the error that tells the user what to do about it."""


class Source(Protocol):
    """Where the model comes from."""

    label: str

    @property
    def warnings(self) -> list[str]:
        """The notes that a report shows about the model. Tasks and exporters add their own."""

    @property
    def revision(self) -> str | None: ...

    @property
    def identity(self) -> str | None:
        """A hash of all that decides the model's outputs. None where that cannot be known."""


class Task(ABC):
    """What a model's examples and predictions are."""

    # What an example is called in an export that takes raw input, and in a user's codec.
    raw_inputs: tuple[str, ...] = ()
    name: ClassVar[str]
    # How it is spoken to: "tensors" in and out, or "generation" from prompts.
    modality: ClassVar[str]
    # The metric that a margin applies to.
    quality_metric: str
    # A reference that scores less on it does not answer what the labels ask, so they are not used.
    least_quality = 0.0
    # These are shown as they are, and all other metrics as percentages.
    metrics_in_own_units: ClassVar[tuple[str, ...]] = ()
    # The fields of a record that it reads.
    columns: tuple[str, ...] = ()

    checkpoint: Source

    @property
    def identity(self) -> str | None:
        """A hash of all that decides the outputs, or None where that cannot be known."""
        return self.checkpoint.identity

    @abstractmethod
    def read_examples(self, records: Iterable[Record]) -> Sequence[Example]:
        """Turn the records of a data set into examples, or raise InputError at a bad one."""

    @abstractmethod
    def sample_examples(self) -> Sequence[Example]:
        """Return the bundled examples, which serve when the user gives no data."""

    @abstractmethod
    def generated_examples(self, count: int, random: Random) -> Sequence[Example]:
        """Make up that many examples, with no labels."""

    def score(self, example: Any, prediction: Prediction) -> dict[str, float]:
        """Return the metrics of one labelled example, from 0 to 1."""
        return {}

    def pooled_metrics(
        self, examples: Sequence[Any], predictions: Sequence[Prediction | None]
    ) -> dict[str, float]:
        """Return those metrics that are not the mean of the examples' scores."""
        return {}

    def weighted_quality(
        self, examples: Sequence[Any], predictions: Sequence[Prediction | None]
    ) -> Callable[[Array], float] | None:
        """Return a pooled quality metric as a function of the examples' weights."""
        return None

    def gaps_in(self, predictions: Sequence[Prediction]) -> Sequence[str]:
        """Say what data leaves untested, when the reference answers it with these predictions."""
        return ()

    def agreement(
        self, examples: Sequence[Any], ours: Sequence[Prediction], theirs: Sequence[Prediction]
    ) -> dict[str, list[float]]:
        """Return measures from 0 to 1 that need no labels. The first covers every example."""
        return {"agreement": [float(str(a) == str(b)) for a, b in zip(ours, theirs, strict=True)]}


class TensorTask(Task):
    """A task whose model takes and gives tensors."""

    modality = "tensors"

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    # None for a black box, whose purpose is not known.
    purpose: Purpose | None = "other"
    # For a classifier: its classes, and the forms in which a deployment may give them.
    classes: ClassOutputs | None = None
    # The outputs whose second axis lists a set, such as detections, in no fixed order.
    unordered_outputs: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def codec(self, binding: Binding, examples: Sequence[Example]) -> Codec:
        """Return the codec through which these examples reach the bound deployment."""

    def model_outputs(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        """Return those outputs of the torch model that this deployment's are made from."""
        return self.outputs

    def input_ports(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        """Return what this deployment takes: the model's own inputs, or text or files."""
        return self.inputs

    def preparations(self, offered: Signature, name_map: Mapping[str, str]) -> Mapping[str, str]:
        """Return the ways in which this deployment may take its input, and prepare it.

        Each has a name, and a phrase for the report. Any of them is right, and the first is usual.
        """
        return {}

    def unaccounted(
        self, binding: Binding, examples: Sequence[Any], answered_ways: Sequence[str]
    ) -> Sequence[Unaccounted]:
        """Return what these examples, sent in this way, cannot show of the deployment."""
        return ()

    def output_ports(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        """Return what this deployment gives: the model's own outputs, or finished ones."""
        inputs = self.input_ports(offered, name_map)
        finished = self.classes and self.classes.ports(offered, name_map, inputs)
        return finished or self.model_outputs(offered, name_map)

    def with_finished(
        self,
        port: Port | None,
        own: Sequence[Port],
        offered: Signature,
        name_map: Mapping[str, str],
    ) -> Sequence[Port]:
        """Put a finished output in the place of the model's `own`, if the deployment gives it.

        The port's `reading` is a pattern for the names that such an output goes by.
        """
        if port is None:
            return own
        types = {"BYTES"} if port.kind == "text" else NUMBER_TYPES - set(FLOAT_TYPES)
        fitting = [info.name for info in offered.outputs if info.datatype in types]
        if not fitting:
            return own
        named = [name for name in fitting if re.search(str(port.reading), name.lower())] or fitting
        mapped = {*name_map, *name_map.values()}
        served = named[0] if len(named) == 1 and port.name not in mapped else None
        given = mapped | {info.name for info in offered.outputs}
        return [replace(port, served=served), *(each for each in own if each.name in given)]

    def bind(
        self, offered: Signature, name_map: Mapping[str, str], examples: Sequence[Example]
    ) -> Binding:
        """Match the task's tensors to a deployment's. Raises SignatureMismatch or InputError."""
        inputs = self.input_ports(offered, name_map)
        return bind(inputs, self.output_ports(offered, name_map), offered, name_map)

    def model_ports(self, binding: Binding) -> tuple[Sequence[Port], Sequence[Port]]:
        """Return the inputs and outputs that the model itself has, behind this deployment."""
        own = [replace(port, served=None) for port in binding.output_ports if port.kind != "text"]
        is_finished = self.classes or any(port.reading for port in binding.output_ports)
        return self.inputs, own if own and not is_finished else self.outputs

    def reference_runner(self, deployed: AsDeployed, binding: Binding) -> Runner:
        """Return a runner of an opaque reference that takes and gives the task's tensors."""

        def run(inputs: Arrays) -> Arrays:
            given = deployed.run(binding.outgoing(inputs))
            outputs = binding.incoming(given)
            return outputs | alternatives_in(given, outputs)

        return FunctionRunner(run)

    def reference_names(self, name_map: Mapping[str, str]) -> Mapping[str, str]:
        """Return the map between an opaque reference's names and the deployment's.

        The spec's map leads from the task's names, so both sides must have the same ones.
        """
        return {}

    @abstractmethod
    def whole_codec(self, binding: Binding, examples: Sequence[Example]) -> Codec:
        """Return the task's codec, extended to finished outputs and to recorded requests."""

    def completed(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        """Add the model's outputs that follow from those of a graph which stops early."""
        return outputs

    def mistaken_outputs(self, inputs: Arrays, outputs: Arrays) -> Mapping[str, Array]:
        """Return what common mistakes would make of the model's outputs, each under its words."""
        return {}

    def mistaken_inputs(self, codec: Codec, request: Arrays) -> Iterable[tuple[str, Arrays]]:
        """Return the model's inputs that common mistakes would make of a request, with words."""
        return ()

    def own_signature(self) -> Signature:
        """Return the signature of a deployment that has exactly the task's tensors."""
        return signature_for(self.inputs, self.outputs)

    def own_codec(self, examples: Sequence[Example]) -> Codec:
        """Return a codec for running the torch model with no deployment."""
        return self.codec(bind(self.inputs, self.outputs, self.own_signature(), {}), examples)
