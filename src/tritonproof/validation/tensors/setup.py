"""All that follows from a signature before any request: the probes, and the tolerances."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tritonproof import progress
from tritonproof.errors import RequestFailed, did_you_mean
from tritonproof.precisions import PRECISIONS
from tritonproof.references.cache import CachedReference
from tritonproof.runners.binding import Binding, Port, bind
from tritonproof.runners.slices import InSlices
from tritonproof.spec import Spec
from tritonproof.tasks.base import TensorTask
from tritonproof.tensors import Signature, take_rows
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.deployment import ProbeLimits
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.tensors.comparator import TensorComparator
from tritonproof.validation.tensors.data import batches_of
from tritonproof.validation.tensors.outputs import Expectation, compare_outputs
from tritonproof.validation.tensors.probes import ProbePlan, make_plan
from tritonproof.validation.tensors.rounding import RoundingMeter
from tritonproof.validation.tolerances import STEADY_SHARE, Tolerances

_CALIBRATION_EXAMPLES = 4


@dataclass(frozen=True)
class TensorSetup:
    """The probes for one signature, and the comparator that holds answers to the reference."""

    signature: Signature
    binding: Binding
    # The outputs of the torch model that the deployment's are made from.
    model_outputs: Sequence[Port]
    plan: ProbePlan
    comparator: TensorComparator


def set_up(
    signature: Signature, target: ValidationTarget, task: TensorTask, reference: CachedReference
) -> TensorSetup:
    """Bind the signature, draw the probes, and measure the reference's rounding.

    Raises SignatureMismatch, or ReferenceFailed if the reference cannot be trusted.
    """
    spec = target.spec
    binding = bind(*task.ports(signature, spec.name_map), signature, spec.name_map)
    model_outputs = task.model_outputs(signature, spec.name_map)
    names = [port.name for port in model_outputs]
    codec = task.codec(binding, target.examples)
    precision = PRECISIONS[spec.precision or binding.precision]
    plan = make_plan(codec, spec.seed, ProbeLimits.of(spec))

    progress.log.info("Measuring the reference's own rounding")
    meter = RoundingMeter(reference, names, codec, precision)
    tolerances = Tolerances(precision, _overrides(spec, binding))
    runner = reference.runner(names)
    comparator = TensorComparator(
        codec, binding.output_ports, codec.adapt(runner), tolerances, meter
    )
    together = comparator.expect(plan.together)
    examples = batches_of(codec, target.examples[:_CALIBRATION_EXAMPLES])[0].inputs
    try:
        for inputs in (*plan.calibration, examples):
            tolerances = tolerances.including(meter.measure(inputs, draws=1))
        again = codec.adapt(reference.uncached.runner(names)).run(plan.together)
    except RequestFailed as error:
        raise ReferenceFailed(str(error)) from error
    reference.source.release(keep="fp32")

    # Rounding was measured on this same reference, so only a fixed bound can expose its noise.
    bounds = {name: STEADY_SHARE * each.scale for name, each in tolerances.rounding.items()}
    steady = replace(tolerances, overrides=bounds)
    if not (repeat := compare_outputs(together, again).worst(steady)).passed:
        raise ReferenceFailed(f"it changes from run to run: {repeat.message}")
    first = Expectation(take_rows(together.outputs, [0]), together.significant[:1], True)
    alone = take_rows(comparator.expect(plan.alone).outputs, [0])
    independent = codec.server_pads or compare_outputs(first, alone).worst(steady).passed
    comparator = replace(
        comparator,
        baseline=codec.adapt(InSlices(runner) if independent else runner),
        tolerances=tolerances,
        tight_merged=independent,
    )
    return TensorSetup(signature, binding, model_outputs, plan, comparator)


def _overrides(spec: Spec, binding: Binding) -> dict[str, float]:
    names = {info.name: name for name, info in binding.outputs.items()}
    names |= {name: name for name in binding.outputs}
    for name in spec.tolerances:
        if name not in names:
            raise spec.mistake(
                f"tolerances.{name}", f"there is no output '{name}'. {did_you_mean(name, names)}"
            )
    return {names[name]: value for name, value in spec.tolerances.items()}
