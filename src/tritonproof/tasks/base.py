"""What the rest of the package needs of a task: a model, its examples, and its metrics."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

from tritonproof.data.records import Record
from tritonproof.errors import InputError
from tritonproof.files import fingerprint
from tritonproof.models.black_boxes.base import BlackBox
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.precisions import PRECISIONS
from tritonproof.runners.binding import Binding, Port, bind, signature_for
from tritonproof.spec import Spec
from tritonproof.spec.section import AnySection, Section, parse_section
from tritonproof.tasks.codec import Codec, Prediction, Random
from tritonproof.tasks.finishing.classes import ClassOutputs
from tritonproof.tasks.finishing.unordered import UnorderedCodec
from tritonproof.tasks.raw_interface import (
    Postprocessing,
    Preprocessing,
    class_finishing,
    plain_finishing,
)
from tritonproof.tasks.recorded import RecordedCodec, is_recorded
from tritonproof.tensors import FLOAT_TYPES, NUMBER_TYPES, Array, Arrays, Signature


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


class Source(Protocol):
    """Where the torch model comes from."""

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
    """A model, and what its examples and predictions are."""

    name: ClassVar[str]
    # How it is spoken to: "tensors" in and out, or "generation" from prompts.
    kind: ClassVar[str]
    # The metric that a margin applies to.
    quality_metric: ClassVar[str]
    # Whether `load` can choose among attention kernels.
    has_attention_kernels: ClassVar[bool] = False
    # The fields of a record that it reads.
    columns: tuple[str, ...] = ()

    checkpoint: Source
    # The reference, where that is not the task's own torch model.
    black_box: BlackBox | None = None

    @abstractmethod
    def __init__(self, checkpoint: Any, spec: Spec) -> None: ...

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        """Say whether the model's own files imply this task."""
        return False

    @classmethod
    def variant_for(cls, checkpoint: Checkpoint) -> type["Task"]:
        """Return the class that does this task for that kind of model."""
        return cls

    @property
    def identity(self) -> str | None:
        """A hash of all that decides the outputs, or None where that cannot be known."""
        return self.checkpoint.identity

    @abstractmethod
    def load(self, attention: str | None = None, precision: str = "fp32") -> Any:
        """Return a new copy of the torch module, which takes and gives its tensors by name."""

    @abstractmethod
    def skeleton(self) -> Any:
        """Return that module's structure, for which no weights need be read."""

    def save(self, folder: Path) -> None:
        """Write the model in the format of transformers, for another Python to load."""
        raise InputError(f"{self.checkpoint.label} is no transformers model. Use torch instead.")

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

    kind = "tensors"

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    # For a classifier: its classes, and the forms in which a deployment may give them.
    classes: ClassOutputs | None = None
    # The outputs whose second axis lists a set, such as detections, in no fixed order.
    unordered_outputs: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def export_example(self) -> Arrays:
        """Return a small batch for the exporter to trace."""

    def require_exportable(self) -> None:
        """Refuse a model that can be a reference, and cannot be exported."""

    def preprocessing(self) -> Preprocessing:
        """Return the step before the network, in an export that takes raw input."""
        raise InputError(f"The task '{self.name}' has no raw input. Leave out --interface raw.")

    def postprocessing(self) -> Postprocessing:
        """Return the step after the network. By default it passes the outputs on as they are."""
        return class_finishing(self.classes) if self.classes else plain_finishing(self.outputs)

    @abstractmethod
    def codec(self, binding: Binding, examples: Sequence[Example]) -> Codec:
        """Return the codec through which these examples reach the bound deployment."""

    def model_outputs(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        """Return those outputs of the torch model that this deployment's are made from."""
        return self.outputs

    def input_ports(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        """Return what this deployment takes: the model's own inputs, or text or files."""
        return self.inputs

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

    def black_box_names(self, spec: Spec) -> Mapping[str, str]:
        """Return the map between a black box's names and the deployment's.

        The spec's map leads from the task's names, so both sides must have the same ones.
        """
        return {}

    def whole_codec(self, binding: Binding, examples: Sequence[Example]) -> Codec:
        """Return the task's codec, extended to finished outputs and to recorded requests."""
        recorded = is_recorded(examples)
        codec = self.codec(binding, () if recorded else examples)
        if self.classes:
            codec = self.classes.finishing(codec, binding)
        if self.unordered_outputs:
            codec = UnorderedCodec(codec, self.unordered_outputs)
        return RecordedCodec(codec, binding) if recorded else codec

    def completed(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        """Add the model's outputs that follow from those of a graph which stops early."""
        return outputs

    def mistaken_outputs(self, inputs: Arrays, outputs: Arrays) -> Mapping[str, Array]:
        """Return what common mistakes would make of the model's outputs, each under its words."""
        return {}

    def own_codec(self, examples: Sequence[Example]) -> Codec:
        """Return a codec for running the torch model with no deployment."""
        return self.codec(
            bind(self.inputs, self.outputs, signature_for(self.inputs, self.outputs), {}),
            examples,
        )


class PretrainedTask(Task):
    """A task whose model transformers loads."""

    has_attention_kernels = True
    # The class that loads it, and the endings of the architectures that imply it.
    auto_class: str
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

    def near_tie(self, binding: Binding) -> float:
        """Return how close two logits may be, and rightly come out in either order."""
        precision = PRECISIONS[self._spec.precision or binding.precision]
        # The choices of a quantised model are judged as quality.
        return math.inf if precision.quantised else precision.near_tie

    def _require_no_options(self) -> None:
        self._options(Section)

    def _options(self, section: type[AnySection]) -> AnySection:
        return parse_section(section, self._spec.task_options, self._spec.origin, ("task_options",))
