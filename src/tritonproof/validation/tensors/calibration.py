"""All that follows from a signature before any request: the probes, and the tolerances."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tritonproof.core.binding import Binding
from tritonproof.core.check_names import CheckName
from tritonproof.core.precisions import PRECISIONS, Precision, with_fp32_layers
from tritonproof.core.rounds import attempt
from tritonproof.core.standard import Standard
from tritonproof.errors import RequestFailed, did_you_mean
from tritonproof.tasks.base import Example, GivenRequest
from tritonproof.tasks.codec import Codec
from tritonproof.tensors import Arrays, take_rows
from tritonproof.validation.checks import ProbeCheck
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.run import Run
from tritonproof.validation.tensors.boundaries import boundary_checks
from tritonproof.validation.tensors.comparator import TensorComparator, output_errors
from tritonproof.validation.tensors.data import batches_of
from tritonproof.validation.tensors.directed import audit_of, directed_checks
from tritonproof.validation.tensors.interface import Interface
from tritonproof.validation.tensors.outputs import compare_outputs
from tritonproof.validation.tensors.overflow import HalfRange
from tritonproof.validation.tensors.probes import ProbePlan, make_plan
from tritonproof.validation.tensors.quantised import NoiseComparators, quantisation_of
from tritonproof.validation.tensors.reference import BoundReference, bound_reference
from tritonproof.validation.tensors.rounding import Meter
from tritonproof.validation.tensors.row_cost import has_costly_rows
from tritonproof.validation.tensors.weights import WeightAudit
from tritonproof.validation.tolerances import STEADY_SHARE, Tolerances

_CALIBRATION_EXAMPLES = 4
_STEADY = replace(PRECISIONS["fp32"], multiple=0)


@dataclass(frozen=True)
class Calibration:
    """The probes for one signature, and the comparator that holds answers to the reference."""

    interface: Interface
    reference: BoundReference
    plan: ProbePlan
    comparator: TensorComparator
    # For a quantised model whose reference can be quantised too.
    noise: NoiseComparators | None


def calibrate(run: Run, interface: Interface) -> Calibration:
    """Draw the probes, and measure the reference's rounding. Raises ReferenceFailed."""
    codec = interface.codec
    reference = bound_reference(run, interface.task, interface.binding, codec)
    examples = run.examples[:_CALIBRATION_EXAMPLES]
    sample = first_batch(run, codec)
    precision = run.standard.precision(reference.implied_precision(sample))
    audit = audit_of(run, codec)
    plan = plan_for(run, interface, reference, audit.intact_tables if audit else ())

    precision = _without_overflow(run, interface, precision, [sample, *plan.calibration])
    meter = reference.meter(precision, False)
    unmeasured = _unmeasured_tolerances(run, interface.binding, precision)
    trial = TensorComparator(codec, reference.output_ports, reference.runner, unmeasured, meter)
    with naming_refused(examples, trial):
        trial.expect(sample)
    if not trial.accepts(plan.together):
        plan = replace(plan, together=sample, alone=codec.capacity.fill(take_rows(sample, [0])))
    batches = [*filter(trial.accepts, plan.calibration), sample]
    aimed = _aimed_checks(run, interface, reference, precision, audit)
    tolerances = _measured(unmeasured, meter, batches)

    steady = _steady_tolerances(run, tolerances)
    _require_repeatable(trial, reference, plan.together, steady)
    independent = _rows_are_independent(trial, plan, tolerances, steady)
    comparator = replace(
        trial,
        baseline=reference.sliced if independent else reference.runner,
        tolerances=tolerances,
        second_opinion=reference.second_opinion(precision, independent),
        exact_merged=independent,
    )
    noise = _noise(run, reference, comparator, batches) if precision.quantised else None
    run.reference.source.release("fp32")
    plan = replace(plan, checks=[*plan.checks, *aimed])
    return Calibration(interface, reference, plan, comparator, noise)


def first_batch(run: Run, codec: Codec) -> Arrays:
    """Return a request with the first few examples."""
    return batches_of(codec, run.examples[:_CALIBRATION_EXAMPLES])[0].inputs


def plan_for(
    run: Run, interface: Interface, reference: BoundReference, audited_tables: Collection[int]
) -> ProbePlan:
    """Draw as many probes as a row's cost allows."""
    has_steps = interface.binding.signature.has_steps
    is_frugal = has_costly_rows(run, interface.codec, reference.uncached)
    return make_plan(interface.codec, run.standard, has_steps, audited_tables, is_frugal=is_frugal)


@contextmanager
def naming_refused(examples: Sequence[Example], comparator: TensorComparator) -> Iterator[None]:
    """Turn the block's ReferenceFailed into an InputError, if a given request is the cause."""
    try:
        yield
    except ReferenceFailed:
        for example in examples:
            if not isinstance(example, GivenRequest):
                break
            try:
                for batch in batches_of(comparator.codec, [example]):
                    comparator.baseline.run(batch.inputs)
            except RequestFailed as error:
                raise example.refusal(error) from error
        raise


def _unmeasured_tolerances(run: Run, binding: Binding, precision: Precision) -> Tolerances:
    overrides = _overrides(run.standard, binding)
    if run.model_reference:
        return Tolerances(precision, overrides)
    source = "the declared" if run.standard.declared_precision else "its output type,"
    origin = f"from the reference's own spread and {source} {precision.name}"
    return Tolerances(precision, overrides, origin=origin)


def _without_overflow(
    run: Run, interface: Interface, precision: Precision, requests: list[Arrays]
) -> Precision:
    """A reference that overflows measures no rounding, so it keeps the layers that do in fp32."""
    if precision.name != "fp16" or run.reference.source.inspect_modules() is None:
        return precision
    half = HalfRange(run, interface)
    layers = half.fp32_layers([each for each in half.overflows(requests) if each.is_infinite])
    return replace(precision, rough=with_fp32_layers(precision.rough, layers))


def _overrides(standard: Standard, binding: Binding) -> dict[str, float]:
    names = {info.name: name for name, info in binding.outputs.items()}
    names |= {name: name for name in binding.outputs}
    for name in standard.tolerances:
        if name not in names:
            raise standard.mistake(
                f"tolerances.{name}", f"there is no output '{name}'. {did_you_mean(name, names)}"
            )
    return {names[name]: value for name, value in standard.tolerances.items()}


def _aimed_checks(
    run: Run,
    interface: Interface,
    reference: BoundReference,
    precision: Precision,
    audit: WeightAudit | None,
) -> list[ProbeCheck]:
    if run.model_reference:
        return list(directed_checks(run, interface.codec, audit))
    if precision.is_full and not interface.binding.signature.has_steps:
        return list(boundary_checks(interface.codec, reference.runner, run.standard))
    return []


def _measured(tolerances: Tolerances, meter: Meter, batches: list[Arrays]) -> Tolerances:
    try:
        for inputs in batches:
            tolerances = tolerances.including(meter.measure(inputs, draws=1))
    except RequestFailed as error:
        raise ReferenceFailed(str(error)) from error
    return tolerances


def _steady_tolerances(run: Run, measured: Tolerances) -> Tolerances:
    """Rounding was measured on this same reference, so only a fixed bound can expose its noise."""
    # One with no other precision may be a GPU's, whose kernels need not repeat their last bits.
    bound = STEADY_SHARE if run.model_reference else max(STEADY_SHARE, measured.precision.floor)
    return Tolerances(replace(_STEADY, floor=bound, ceiling=1), {}, measured.rounding)


def _require_repeatable(
    comparator: TensorComparator, reference: BoundReference, inputs: Arrays, steady: Tolerances
) -> None:
    once = comparator.expect(inputs)
    again = attempt(partial(reference.uncached.run, inputs))
    repeat = output_errors(once, again, (), exact=True).worst(steady)
    if not repeat.passed:
        raise ReferenceFailed(f"it changes from run to run: {repeat.message}")


def _rows_are_independent(
    comparator: TensorComparator, plan: ProbePlan, tolerances: Tolerances, steady: Tolerances
) -> bool:
    """Say whether the reference gives a row the same answer alone as in a batch."""
    first = replace(comparator.expect(plan.together).rows([0]), server_pads=True)
    errors = compare_outputs(first, comparator.expect(plan.alone).rows([0]).outputs)
    if comparator.codec.server_pads or errors.ratio(steady) <= 1:
        return True
    bounds = {name: STEADY_SHARE * each.scale for name, each in tolerances.rounding.items()}
    return all(errors.ratio(replace(tolerances, overrides=each)) <= 1 for each in ({}, bounds))


def _noise(
    run: Run, reference: BoundReference, usual: TensorComparator, batches: list[Arrays]
) -> NoiseComparators | None:
    precision, may_clip = quantisation_of(run)
    if run.model_reference is None:
        return None

    def at(other: Precision, whole_batch: bool) -> TensorComparator:
        meter = reference.meter(other, whole_batch)
        return replace(
            usual, tolerances=_measured(Tolerances(other, {}), meter, batches), meter=meter
        )

    spared = {CheckName.DATA}
    if may_clip:
        spared |= {CheckName.VALUES, CheckName.EXTREMES, CheckName.WEIGHTS}
        spared |= {CheckName.CONSTANTS, CheckName.ABSENCES, CheckName.EXPLORE}
    return NoiseComparators(
        noisy=at(precision, whole_batch=True),
        # Whoever quantises a model may approximate its activations too, as fp16 would hide.
        dequantised=at(PRECISIONS["fp16"], whole_batch=False),
        spared_checks=frozenset(spared),
    )
