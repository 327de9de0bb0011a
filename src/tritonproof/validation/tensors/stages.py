"""Hold each stage of our own ensembles to the reference, at the boundaries between them.

A stage is given the reference's hidden state, so an error in one does not spread to the next.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.core.precisions import Precision
from tritonproof.core.reference_cache import CachedReference
from tritonproof.core.results import CheckResult, Diagnosis
from tritonproof.core.rounds import attempt
from tritonproof.errors import RequestFailed
from tritonproof.tensors import Array, Arrays, numpy_type, row_count
from tritonproof.validation.checks import CheckContext
from tritonproof.validation.comparison import Difference
from tritonproof.validation.tensors.checks import TensorCheck
from tritonproof.validation.tensors.comparator import output_errors
from tritonproof.validation.tensors.outputs import Expectation
from tritonproof.validation.tensors.rounding import rounding_between
from tritonproof.validation.tolerances import Tolerances


@dataclass(frozen=True)
class Boundaries:
    """The reference's hidden states between the stages, and the tolerance for each."""

    values: Arrays
    real: Array
    tolerances: Tolerances

    def compare(self, name: str, outcome: Arrays | RequestFailed) -> Difference:
        """Hold what a stage gave for one boundary to the reference's."""
        expected = Expectation({name: self.values[name]}, self.real)
        return output_errors(expected, outcome, (), exact=True).worst(self.tolerances)


def reference_boundaries(
    reference: CachedReference, precision: Precision, names: Sequence[str], inputs: Arrays
) -> Boundaries | None:
    """Run the reference, and keep what passes the boundaries. None if it shows no modules."""
    modules = reference.source.inspect_modules()
    if modules is None:
        return None
    values = {}
    for each in (precision.rough, precision.fine):
        run = partial(modules.at_boundaries, boundaries=names, precision=each)
        values[each] = reference.remembering(run, [each, list(names)]).run(inputs)
    reference.source.release("fp32")
    real = inputs.get("attention_mask", np.ones(row_count(inputs))).astype(bool)
    fine = Expectation(values[precision.fine], real)
    tolerances = Tolerances(precision, {}, rounding_between([values[precision.rough]], fine))
    return Boundaries(values.get("fp32") or fine.outputs, real, tolerances)


class StagesCheck(TensorCheck):
    """Calls the stages one by one, on a typical batch and on the request that failed, if any."""

    name = CheckName.STAGES
    needs = ("stages", "model-reference")

    def run(self, context: CheckContext) -> CheckResult:
        precision = self.session.precision
        if precision.quantised:
            reason = f"{precision.name} is far from the reference by design"
            return CheckResult(self.name, "skipped", reason)
        requests = [self.session.plan.together]
        if context.log.failure:
            requests.append(context.log.failure.comparison.request)
        for inputs in requests:
            try:
                result = self._result(list(self._compare_stages(inputs)))
            except RequestFailed as error:
                return CheckResult(self.name, "skipped", f"the stages cannot be compared: {error}")
            if result.status == "fail":
                break
        return result

    def _compare_stages(self, inputs: Arrays) -> Iterator[tuple[str, Difference]]:
        session = self.session
        comparator = session.calibration.comparator
        names = session.connection.config.stage_boundaries
        hidden = reference_boundaries(session.run.reference, session.precision, names, inputs)
        if hidden is None:
            raise RequestFailed("the reference does not expose its modules")
        ensemble = session.connection.ensemble()
        if ensemble is None:
            raise RequestFailed("the server does not show them")
        final = comparator.expect(inputs)
        for step in ensemble.steps:
            feed = {
                info.name: (inputs | hidden.values)[info.name].astype(numpy_type(info.datatype))
                for info in step.model.signature.inputs
            }
            outcome = attempt(partial(step.model.run, feed))
            if given := hidden.values.keys() & step.outputs.keys():
                yield step.name, hidden.compare(given.pop(), outcome)
            else:
                errors = output_errors(final, outcome, (), exact=True)
                yield step.name, errors.worst(comparator.tolerances)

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
