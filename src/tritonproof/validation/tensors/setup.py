"""All that follows from a signature before any request: the probes, and the tolerances."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tritonproof import progress
from tritonproof.errors import RequestFailed, did_you_mean
from tritonproof.precisions import PRECISIONS, Precision
from tritonproof.references.cache import CachedReference
from tritonproof.runners.binding import Binding
from tritonproof.spec import Spec
from tritonproof.tasks.base import TensorTask
from tritonproof.tensors import Arrays, Signature, take_rows
from tritonproof.validation.checks import ProbeCheck
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.deployment import ProbeLimits, attempt
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.tensors.baselines import Baseline, baseline_for
from tritonproof.validation.tensors.boundaries import boundary_checks
from tritonproof.validation.tensors.comparator import TensorComparator, output_errors
from tritonproof.validation.tensors.data import batches_of
from tritonproof.validation.tensors.outputs import compare_outputs
from tritonproof.validation.tensors.probes import ProbePlan, make_plan
from tritonproof.validation.tensors.quantised import quantisation_of
from tritonproof.validation.tensors.refused import naming_refused
from tritonproof.validation.tensors.rounding import Meter
from tritonproof.validation.tensors.weights import WeightAudit
from tritonproof.validation.tolerances import STEADY_SHARE, Tolerances
from tritonproof.validation.validator import DATA

_CALIBRATION_EXAMPLES = 4
_STEADY = replace(PRECISIONS["fp32"], multiple=0)


@dataclass(frozen=True)
class TensorSetup:
    """The probes for one signature, and the comparator that holds answers to the reference."""

    signature: Signature
    binding: Binding
    baseline: Baseline
    plan: ProbePlan
    comparator: TensorComparator
    # For a quantised model: holds answers to the reference, at the noise of quantisation.
    noise: TensorComparator | None
    # For a quantised model: holds its file to the reference, once the rounding is undone.
    unrounded: TensorComparator | None
    # The checks whose probes are left to the serving comparison alone.
    beyond_noise: frozenset[str]


def set_up(
    signature: Signature, target: ValidationTarget, task: TensorTask, reference: CachedReference
) -> TensorSetup:
    """Bind the signature, draw the probes, and measure the reference's rounding.

    Raises SignatureMismatch, or ReferenceFailed if the reference cannot be trusted.
    """
    spec = target.spec
    binding = task.bind(signature, spec.name_map, target.examples)
    codec = task.whole_codec(binding, target.examples)
    baseline = baseline_for(reference, task, spec, binding, codec)
    examples = batches_of(codec, target.examples[:_CALIBRATION_EXAMPLES])[0].inputs
    precision = baseline.precision(examples)
    audit = _audit(target, baseline)
    tables = audit.intact_tables if audit else ()
    plan = make_plan(codec, spec.seed, ProbeLimits.of(spec), signature.has_steps, tables)

    progress.log.info("Measuring the reference's own rounding")
    meter = baseline.meter(precision)
    tolerances = Tolerances(precision, _overrides(spec, binding))
    if not baseline.has_precisions:
        source = "the declared" if spec.precision else "its output type,"
        origin = f"from the reference's own spread and {source} {precision.name}"
        tolerances = replace(tolerances, origin=origin)
    comparator = TensorComparator(
        codec, baseline.output_ports, baseline.runner(), tolerances, meter
    )
    with naming_refused(target.examples[:_CALIBRATION_EXAMPLES], comparator):
        comparator.expect(examples)
    if not comparator.accepts(plan.together):
        first_row = codec.capacity.fill(take_rows(examples, [0]))
        plan = replace(plan, together=examples, alone=first_row)
    together = comparator.expect(plan.together)
    calibration = [*filter(comparator.accepts, plan.calibration), examples]
    plan = replace(plan, checks=[*plan.checks, *_aimed_checks(target, baseline, precision, audit)])
    tolerances = _calibrated(tolerances, meter, calibration)
    again = attempt(partial(baseline.runner(cached=False).run, plan.together))

    # Rounding was measured on this same reference, so only a fixed bound can expose its noise.
    # One with no other precision may be a GPU's, whose kernels need not repeat their last bits.
    bound = STEADY_SHARE if baseline.has_precisions else max(STEADY_SHARE, precision.floor)
    steady = Tolerances(replace(_STEADY, floor=bound, ceiling=1), {}, tolerances.rounding)
    if not (repeat := output_errors(together, again, (), tight=True).worst(steady)).passed:
        raise ReferenceFailed(f"it changes from run to run: {repeat.message}")
    first = replace(together.rows([0]), server_pads=True)
    alone = compare_outputs(first, comparator.expect(plan.alone).rows([0]).outputs)
    bounds = {name: STEADY_SHARE * each.scale for name, each in tolerances.rounding.items()}
    within = (replace(tolerances, overrides={}), replace(tolerances, overrides=bounds))
    independent = (
        codec.server_pads or alone.ratio(steady) <= 1 or all(alone.ratio(t) <= 1 for t in within)
    )
    comparator = replace(
        comparator,
        baseline=baseline.runner(in_slices=independent),
        tolerances=tolerances,
        second_opinion=baseline.second_opinion(precision, in_slices=independent),
        tight_merged=independent,
    )

    def at(other: Precision, whole_batch: bool) -> TensorComparator:
        own = baseline.meter(other, whole_batch)
        measured = _calibrated(Tolerances(other, {}), own, calibration)
        return replace(comparator, tolerances=measured, meter=own)

    noise = unrounded = None
    beyond_noise = {DATA}
    scheme = quantisation_of(target) if precision.quantised else None
    if scheme and baseline.has_precisions:
        noise = at(scheme.noise, whole_batch=True)
        # Whoever quantises a model may approximate its activations too, as fp16 would hide.
        unrounded = at(PRECISIONS["fp16"], whole_batch=False)
        beyond_noise |= {"values", "extremes", "weights"} if scheme.may_clip else set()
    reference.source.release(keep="fp32")
    return TensorSetup(
        signature,
        binding,
        baseline,
        plan,
        comparator,
        noise,
        unrounded,
        frozenset(beyond_noise),
    )


def _audit(target: ValidationTarget, baseline: Baseline) -> WeightAudit | None:
    if not baseline.has_precisions:
        return None
    # This imports torch, which no other kind of reference needs.
    from tritonproof.validation.tensors.directed import audit_of

    return audit_of(target, baseline.reference, baseline.codec)


def _aimed_checks(
    target: ValidationTarget, baseline: Baseline, precision: Precision, audit: WeightAudit | None
) -> Iterator[ProbeCheck]:
    if baseline.has_precisions:
        from tritonproof.validation.tensors.directed import directed_checks

        yield from directed_checks(target, baseline.reference, baseline.codec, audit)
    elif precision.is_full and not baseline.binding.signature.has_steps:
        yield from boundary_checks(baseline.codec, baseline.runner(), target.spec.seed)


def _calibrated(tolerances: Tolerances, meter: Meter, batches: list[Arrays]) -> Tolerances:
    try:
        for inputs in batches:
            tolerances = tolerances.including(meter.measure(inputs, draws=1))
    except RequestFailed as error:
        raise ReferenceFailed(str(error)) from error
    return tolerances


def _overrides(spec: Spec, binding: Binding) -> dict[str, float]:
    names = {info.name: name for name, info in binding.outputs.items()}
    names |= {name: name for name in binding.outputs}
    for name in spec.tolerances:
        if name not in names:
            raise spec.mistake(
                f"tolerances.{name}", f"there is no output '{name}'. {did_you_mean(name, names)}"
            )
    return {names[name]: value for name, value in spec.tolerances.items()}
