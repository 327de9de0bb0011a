"""Hold each stage of our own ensembles to the reference, at the boundaries between them.

A stage is given the reference's hidden state, so an error in one does not spread to the next.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tritonproof.errors import InputError, RequestFailed
from tritonproof.precisions import Precision
from tritonproof.references.cache import CachedReference
from tritonproof.reports.results import CheckResult, Diagnosis
from tritonproof.tensors import AFTER, BEFORE, Array, Arrays, numpy_type, row_count
from tritonproof.triton.model import TritonModel, ensemble_steps
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.comparison import Difference
from tritonproof.validation.deployment import attempt
from tritonproof.validation.tensors.comparator import TensorComparator, output_errors
from tritonproof.validation.tensors.outputs import Expectation
from tritonproof.validation.tensors.rounding import rounding_between
from tritonproof.validation.tolerances import Tolerances


def boundaries_of(config: Mapping[str, Any]) -> list[str]:
    """Return the tensors between the stages. It is empty unless we cut this pipeline."""
    steps = ensemble_steps(config)[:-1]
    names = [name for step in steps for name in step.get("output_map", {})]
    ours = len(names) == len(steps) and all(name.startswith((AFTER, BEFORE)) for name in names)
    return names if ours else []


@dataclass(frozen=True)
class Boundaries:
    """The reference's hidden states between the stages, and the tolerance for each."""

    values: Arrays
    real: Array
    tolerances: Tolerances

    def compare(self, name: str, outcome: Arrays | RequestFailed) -> Difference:
        """Hold what a stage gave for one boundary to the reference's."""
        expected = Expectation({name: self.values[name]}, self.real)
        return output_errors(expected, outcome, (), tight=True).worst(self.tolerances)


def tap_reference(
    reference: CachedReference, precision: Precision, names: Sequence[str], inputs: Arrays
) -> Boundaries | None:
    """Run the reference with taps at the boundaries. None if it does not expose its modules."""
    values = {}
    for each in (precision.rough, precision.fine):
        runner = reference.source.torch_runner(each)
        if runner is None:
            return None
        tap = partial(runner.tap, boundaries=names)
        values[each] = reference.remembering(tap, [each, names]).run(inputs)
    reference.source.release(keep="fp32")
    real = inputs.get("attention_mask", np.ones(row_count(inputs))).astype(bool)
    fine = Expectation(values[precision.fine], real)
    tolerances = Tolerances(precision, {}, rounding_between([values[precision.rough]], fine))
    return Boundaries(values.get("fp32") or fine.outputs, real, tolerances)


@dataclass
class StagesCheck(Check):
    """Calls the stages one by one, on a typical batch and on the request that failed, if any."""

    ensemble: TritonModel
    reference: CachedReference
    comparator: TensorComparator
    typical: Arrays
    name: str = "stages"

    def run(self, context: CheckContext) -> CheckResult:
        precision = self.comparator.tolerances.precision
        if precision.quantised:
            reason = f"{precision.name} is far from the reference by design"
            return CheckResult(self.name, "skipped", reason)
        failure = context.log.failure
        for inputs in (self.typical, *([failure.comparison.request] if failure else [])):
            try:
                result = self._result(list(self._compare_stages(inputs)))
            except (InputError, RequestFailed) as error:
                return CheckResult(self.name, "skipped", f"the stages cannot be compared: {error}")
            if result.status == "fail":
                break
        return result

    def _compare_stages(self, inputs: Arrays) -> Iterator[tuple[str, Difference]]:
        config = self.ensemble.config
        tolerances = self.comparator.tolerances
        hidden = tap_reference(self.reference, tolerances.precision, boundaries_of(config), inputs)
        if hidden is None:
            raise RequestFailed("the reference does not expose its modules")
        final = self.comparator.expect(inputs)
        for step in ensemble_steps(config):
            stage = TritonModel(self.ensemble.client, step["model_name"])
            feed = {
                info.name: (inputs | hidden.values)[info.name].astype(numpy_type(info.datatype))
                for info in stage.signature.inputs
            }
            outcome = attempt(partial(stage.run, feed))
            if names := hidden.values.keys() & step["output_map"].keys():
                yield stage.name, hidden.compare(names.pop(), outcome)
            else:
                yield stage.name, output_errors(final, outcome, (), tight=True).worst(tolerances)

    def _result(self, stages: list[tuple[str, Difference]]) -> CheckResult:
        table = [
            {"stage": number, "model": model, "ratio": difference.ratio}
            for number, (model, difference) in enumerate(stages, 1)
        ]
        count = len(stages)
        for number, (model, difference) in enumerate(stages, 1):
            if not difference.passed:
                detail = f"in stage {number} of {count}, {difference.message}"
                reason = "The outputs are within tolerance, and a boundary between stages is not."
                found = Diagnosis("export", reason, pipeline_stage=number, stage_model=model)
                return CheckResult(
                    self.name, "fail", detail, count, figures={"stages": table}, diagnosis=found
                )
        detail = f"each of {count} stages matches the reference at its boundary"
        return CheckResult(self.name, "pass", detail, count, figures={"stages": table})
