"""Make a reference answer the very requests that one deployment is sent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tritonproof.core.as_deployed import AsDeployed
from tritonproof.core.binding import Binding, Port
from tritonproof.core.precisions import Precision
from tritonproof.core.reference import ModelReference, OpaqueReference
from tritonproof.core.reference_cache import CachedReference
from tritonproof.core.rounds import attempt
from tritonproof.core.runner import FunctionRunner, InSlices, Runner
from tritonproof.errors import RequestFailed, TritonproofError, first_line
from tritonproof.tasks.base import TensorTask
from tritonproof.tasks.codec import Codec
from tritonproof.tensors import Arrays
from tritonproof.validation.run import Run
from tritonproof.validation.tensors.rounding import Meter, RoundingMeter
from tritonproof.validation.tensors.spread import SpreadMeter, nudged_opinion


@dataclass(frozen=True)
class BoundReference:
    """The ways to run a reference on the tensors of one codec."""

    runner: Runner
    uncached: Runner
    # This may cut batches up to save memory, so it is only for rows that are independent.
    sliced: Runner
    # Gives another honest way to the same answers, at a precision, and whether in slices.
    second_opinion: Callable[[Precision, bool], Runner | None]
    # Why rows on which that disagrees are left out, as a phrase for the report.
    why_undefined: str
    # Gives what measures its rounding at a precision, and whether on whole batches.
    meter: Callable[[Precision, bool], Meter]
    # Gives the precision that the types of the outputs imply, from any valid request.
    implied_precision: Callable[[Arrays], str]
    # The form that its outputs must have. With None, its own outputs set the form.
    output_ports: Sequence[Port] | None


def bound_reference(run: Run, task: TensorTask, binding: Binding, codec: Codec) -> BoundReference:
    """Return the run's reference, as it answers requests in this codec."""
    source = run.reference.source
    if isinstance(source, OpaqueReference):
        deployed = AsDeployed(source, binding.signature, task.reference_names(run.name_map))
        runner = task.reference_runner(deployed, binding)
        return _as_deployed(run.reference, runner, binding, codec)
    outputs = [port.name for port in task.model_ports(binding)[1]]
    return _through_codec(run.reference, outputs, binding, codec)


def model_runner(
    reference: CachedReference, outputs: Sequence[str], precision: str = "fp32", draw: int = 0
) -> Runner:
    """Return a runner that gives those outputs of the task's own model at that precision."""
    model = reference.source
    assert isinstance(model, ModelReference)

    def run(inputs: Arrays) -> Arrays:
        try:
            given = model.run_at(inputs, precision, draw)
        except TritonproofError:
            raise
        except Exception as error:  # The reference may be anyone's code.
            raise RequestFailed(first_line(error)) from error
        return {name: np.asarray(given[name]) for name in outputs if name in given}

    return reference.remembering(run, [precision, list(outputs), draw])


def _through_codec(
    reference: CachedReference, outputs: list[str], binding: Binding, codec: Codec
) -> BoundReference:
    """Put the codec's preprocessing before the task's own model, and its finishing after it."""
    model = reference.source
    assert isinstance(model, ModelReference)

    def second_opinion(precision: Precision, in_slices: bool) -> Runner | None:
        other = model.second_opinion()
        if other is None:
            return None

        def run(inputs: Arrays) -> Arrays:
            return {name: array for name, array in other.run(inputs).items() if name in outputs}

        cached = reference.remembering(run, ["second opinion", outputs])
        return codec.as_reference(InSlices(cached) if in_slices else cached)

    runner_at = partial(model_runner, reference, outputs)
    return BoundReference(
        runner=codec.as_reference(runner_at()),
        uncached=codec.as_reference(model_runner(reference.uncached, outputs)),
        sliced=codec.as_reference(InSlices(runner_at())),
        second_opinion=second_opinion,
        why_undefined="torch's own attention kernels disagree",
        meter=lambda precision, whole: RoundingMeter(codec, precision, whole, runner_at),
        implied_precision=lambda _: binding.implied_precision,
        output_ports=binding.output_ports,
    )


def _as_deployed(
    reference: CachedReference, runner: Runner, binding: Binding, codec: Codec
) -> BoundReference:
    """Give an opaque reference the deployment's own tensors."""

    def answer(inputs: Arrays) -> Arrays:
        outputs = runner.run(inputs)
        if not codec.server_pads:
            return outputs
        length = codec.significant(inputs).shape[1]
        padded = {port.name for port in binding.output_ports if "length" in port.axes}
        return {name: a[:, :length] if name in padded else a for name, a in outputs.items()}

    once, again = (reference.remembering(answer, [n, repr(binding.signature)]) for n in (0, 1))

    def implied_precision(sample: Arrays) -> str:
        given = attempt(partial(once.run, sample))
        declared = getattr(reference.source, "signature", None)
        if declared and any(info.datatype == "BF16" for info in declared.outputs):
            return "bf16"
        is_half = isinstance(given, dict) and any(a.dtype == np.float16 for a in given.values())
        return "fp16" if is_half else "fp32"

    return BoundReference(
        runner=once,
        uncached=FunctionRunner(answer),
        sliced=once,
        second_opinion=lambda precision, _: nudged_opinion(once, precision),
        why_undefined="the reference's answer turns on its inputs' last digit",
        meter=lambda precision, whole: SpreadMeter(codec, precision, whole, once, again),
        implied_precision=implied_precision,
        output_ports=None,
    )
