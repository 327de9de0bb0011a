"""All that follows from a signature, before any request: binding, plan and tolerances."""

from collections.abc import Sequence
from dataclasses import dataclass

from tritonproof import progress
from tritonproof.errors import RequestFailed, did_you_mean
from tritonproof.reports.report import Json, check_result
from tritonproof.runners.binding import Binding, bind
from tritonproof.runners.slices import InSlices
from tritonproof.spec import Spec
from tritonproof.tasks.base import Example, TensorTask
from tritonproof.tensors import Signature, take_rows
from tritonproof.validation.comparison import Expectation, compare
from tritonproof.validation.data_pass import chunks
from tritonproof.validation.judge import Judge, OracleFailed
from tritonproof.validation.plan import Load, Plan, load_for, make_plan
from tritonproof.validation.reference import Reference
from tritonproof.validation.tolerances import Tolerances

_CALIBRATION_EXAMPLES = 4


@dataclass(frozen=True)
class Setup:
    signature: Signature
    binding: Binding
    precision: str
    load: Load
    plan: Plan
    # Holds responses to the reference.
    judge: Judge
    reference_check: Json

    def run_reference_ahead(self, examples: Sequence[Example]) -> None:
        """Fill the reference's store with all that the checks will ask of it."""
        probes = (p.inputs for check in self.plan.checks for each in check.rounds for p in each)
        for inputs in probes if self.precision != "int8" else ():
            self.judge.expect(inputs)
        with progress.counting("Running the reference", len(examples), "examples") as advance:
            for chunk, batches in chunks(self.judge.codec, examples):
                for batch in batches:
                    self.judge.expect(batch.inputs)
                advance(len(chunk))


def set_up(
    signature: Signature,
    spec: Spec,
    task: TensorTask,
    examples: Sequence[Example],
    reference: Reference,
) -> Setup:
    """Raises SignatureMismatch, or OracleFailed if the reference cannot be trusted."""
    inputs, outputs = task.ports(signature, spec.name_map)
    binding = bind(inputs, outputs, signature, spec.name_map)
    codec, precision = task.codec(binding), spec.precision or binding.precision
    load = load_for(spec)
    plan = make_plan(codec, spec.seed, load)

    progress.log.info("Measuring the reference's own rounding")
    tolerances = Tolerances(reference, codec, precision, _overrides(spec, binding))
    judge = Judge(codec, codec.adapt(reference.at()), tolerances, outputs)
    together = judge.expect(plan.together)
    _, batches = next(chunks(codec, examples[:_CALIBRATION_EXAMPLES]))
    try:
        tolerances.calibrate([*plan.calibration, batches[0].inputs])
        again = codec.adapt(reference.uncached()).run(plan.together)
    except RequestFailed as error:
        raise OracleFailed(str(error)) from error
    reference.release(keep="fp32")

    # Rounding was measured on this same reference, so only a fixed bound can expose its noise.
    steady = {name: 1e-4 * tolerances.rounding(name).scale for name in tolerances.allowed}
    repeat = compare(together, again)
    if repeat.ratio(steady) > 1:
        raise OracleFailed(f"it changes from run to run: {repeat.describe(steady)}")
    first = Expectation(take_rows(together.outputs, [0]), together.significant[:1], True)
    alone = judge.expect(plan.alone)
    if not codec.server_pads:
        judge.tight_merged = compare(first, take_rows(alone.outputs, [0])).ratio(steady) <= 1
    detail = "it gave the same outputs twice"
    if judge.tight_merged:
        judge.oracle = codec.adapt(InSlices(reference.at()))
    else:
        detail += "; its rows depend on their batch, so merged rows need only be nearest their own"
    return Setup(
        signature, binding, precision, load, plan, judge, check_result("reference", "pass", detail)
    )


def _overrides(spec: Spec, binding: Binding) -> dict[str, float]:
    names = {info.name: name for name, info in binding.outputs.items()}
    names |= {name: name for name in binding.outputs}
    for name in spec.tolerances:
        if name not in names:
            raise spec.mistake(
                f"tolerances.{name}", f"there is no output '{name}'. {did_you_mean(name, names)}"
            )
    return {names[name]: value for name, value in spec.tolerances.items()}
