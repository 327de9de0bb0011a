"""The two ways in which a reference answers a deployment's requests."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tritonproof.models.black_boxes.base import AsDeployed, BlackBox
from tritonproof.precisions import PRECISIONS, Precision
from tritonproof.references.cache import CachedReference
from tritonproof.runners import FunctionRunner, Runner
from tritonproof.runners.binding import Binding, Port
from tritonproof.runners.slices import InSlices
from tritonproof.spec import Spec
from tritonproof.tasks.base import TensorTask
from tritonproof.tasks.codec import Codec
from tritonproof.tensors import Arrays
from tritonproof.validation.deployment import attempt
from tritonproof.validation.tensors.rounding import Meter, RoundingMeter
from tritonproof.validation.tensors.spread import SpreadMeter, nudged_opinion


@dataclass(frozen=True)
class Baseline(ABC):
    """A reference that takes and gives the tensors of one codec."""

    # Whether it can be run at other precisions, such as a quantised one.
    has_precisions: ClassVar[bool]
    # Why rows on which `second_opinion` disagrees are left out, as a phrase for the report.
    why_undefined: ClassVar[str]

    reference: CachedReference
    task: TensorTask
    spec: Spec
    binding: Binding
    codec: Codec

    @property
    @abstractmethod
    def output_ports(self) -> Sequence[Port] | None:
        """The form that its outputs must have. With None, its own outputs set the form."""

    @abstractmethod
    def runner(self, in_slices: bool = False, cached: bool = True) -> Runner:
        """Return a runner of it. `in_slices` lets that cut batches up, to save memory."""

    @abstractmethod
    def second_opinion(self, precision: Precision, in_slices: bool) -> Runner | None:
        """Return another honest way to the same answers."""

    @abstractmethod
    def meter(self, precision: Precision, whole_batch: bool = False) -> Meter:
        """Return what measures its rounding at that precision."""

    @abstractmethod
    def precision(self, sample: Arrays) -> Precision:
        """Return the precision that answers are judged at. `sample` is any valid request."""


def baseline_for(
    reference: CachedReference, task: TensorTask, spec: Spec, binding: Binding, codec: Codec
) -> Baseline:
    """Return the baseline that suits the task's reference."""
    kind = BlackBoxBaseline if task.black_box else ModelBaseline
    return kind(reference, task, spec, binding, codec)


class ModelBaseline(Baseline):
    """The task's own model, with the codec's preprocessing before it and finishing after it."""

    has_precisions = True
    why_undefined = "torch's own attention kernels disagree"

    @property
    def output_ports(self) -> Sequence[Port]:
        return self.binding.output_ports

    def runner(self, in_slices: bool = False, cached: bool = True) -> Runner:
        reference = self.reference if cached else self.reference.uncached
        return self._adapted(reference.runner(self._names), in_slices)

    def second_opinion(self, precision: Precision, in_slices: bool) -> Runner | None:
        other = self.reference.second_opinion(self._names)
        return other and self._adapted(other, in_slices)

    def meter(self, precision: Precision, whole_batch: bool = False) -> Meter:
        return RoundingMeter(self.codec, precision, whole_batch, self.reference, self._names)

    def precision(self, sample: Arrays) -> Precision:
        return PRECISIONS[self.spec.precision or self.binding.precision]

    @property
    def _names(self) -> list[str]:
        return [port.name for port in self.task.model_ports(self.binding)[1]]

    def _adapted(self, runner: Runner, in_slices: bool) -> Runner:
        return self.codec.adapt(InSlices(runner) if in_slices else runner)


class BlackBoxBaseline(Baseline):
    """A reference that gets the very requests that the deployment does."""

    has_precisions = False
    why_undefined = "the reference's answer turns on its inputs' last digit"
    output_ports = None

    @property
    def box(self) -> BlackBox:
        assert self.task.black_box
        return self.task.black_box

    def runner(self, in_slices: bool = False, cached: bool = True) -> Runner:
        return self._run(0) if cached else FunctionRunner(self._answer)

    def second_opinion(self, precision: Precision, in_slices: bool) -> Runner:
        return nudged_opinion(self.runner(), precision)

    def meter(self, precision: Precision, whole_batch: bool = False) -> Meter:
        return SpreadMeter(self.codec, precision, whole_batch, self._run(0), self._run(1))

    def precision(self, sample: Arrays) -> Precision:
        if self.spec.precision:
            return PRECISIONS[self.spec.precision]
        given = attempt(lambda: self.runner().run(sample))
        is_half = isinstance(given, dict) and any(a.dtype == np.float16 for a in given.values())
        types = {info.datatype for info in self.box.signature.outputs} if self.box.signature else ()
        return PRECISIONS["bf16" if "BF16" in types else "fp16" if is_half else "fp32"]

    def _run(self, repeat: int) -> Runner:
        return self.reference.remembering(self._answer, [repeat, repr(self.binding.signature)])

    def _answer(self, inputs: Arrays) -> Arrays:
        binding = self.binding
        deployed = AsDeployed(self.box, binding.signature, self.task.black_box_names(self.spec))
        outputs = binding.incoming(deployed.run(binding.outgoing(inputs)))
        if not self.codec.server_pads:
            return outputs
        length = self.codec.significant(inputs).shape[1]
        padded = {port.name for port in binding.output_ports if "length" in port.axes}
        return {name: a[:, :length] if name in padded else a for name, a in outputs.items()}
