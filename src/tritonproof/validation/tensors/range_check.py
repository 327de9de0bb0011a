"""See whether an fp16 model overflows. A CPU's kernels compute in fp32, and so can hide that."""

from dataclasses import replace

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.core.results import CheckResult, Diagnosis, Unaccounted
from tritonproof.errors import ModelError
from tritonproof.reports.wording import counted
from tritonproof.tensors import Arrays
from tritonproof.validation.checks import CheckContext
from tritonproof.validation.tensors.checks import TensorCheck
from tritonproof.validation.tensors.data import batches_of
from tritonproof.validation.tensors.overflow import HalfRange, Overflow

_EXAMPLES = 16


class RangeCheck(TensorCheck):
    """Where the reference overflows in fp16, looks whether the file's own fp16 values do too."""

    name = CheckName.RANGE

    def applies(self, context: CheckContext) -> bool:
        has_modules = context.run.reference.source.inspect_modules() is not None
        return has_modules and self.session.precision.name == "fp16"

    def run(self, context: CheckContext) -> CheckResult:
        half = HalfRange(context.run, self.session.calibration.interface)
        requests = self._requests(context)
        overflows = half.overflows(requests)
        if not overflows:
            detail = f"the model stays in the range of fp16 on {counted(len(requests), 'request')}"
            return CheckResult(self.name, "pass", detail, len(requests))
        in_file = self._overflows_in_file(overflows)
        if in_file:
            layers = half.fp32_layers(in_file)
            reason = "A GPU gives wrong answers for it, even where a CPU hides that."
            diagnosis = Diagnosis("export", reason, fp32_layers=layers).hinting(_advice(layers))
            problem = "values inside the file overflow in fp16"
            return CheckResult(self.name, "fail", problem, len(in_file), diagnosis=diagnosis)
        if in_file is not None:
            detail = "the file's fp16 values stay finite, even where the model in plain fp16 fails"
            return CheckResult(self.name, "pass", detail, len(overflows))

        unseen = CheckResult(self.name, "skipped", "no file of the model shows its inner values")
        infinite = [each for each in overflows if each.is_infinite]
        if not infinite:
            return unseen
        note = f"The model overflows in plain fp16. {_advice(half.fp32_layers(infinite))}"
        if self.session.connection.description.get("device") == "cuda":
            return replace(unseen, notes=(note,))
        why = "the model overflows in plain fp16, and a CPU may hide whether the served one does"
        return replace(unseen, notes=(note,), unaccounted=(Unaccounted("fp16-range", why),))

    def _requests(self, context: CheckContext) -> list[Arrays]:
        session = self.session
        plan = session.plan
        steered = [check for check in plan.checks if check.name == CheckName.EXTREMES]
        examples = batches_of(session.comparator.codec, context.examples[:_EXAMPLES])
        return [
            *(failure.comparison.request for failure in context.log.failures.values()),
            *(batch.inputs for batch in examples),
            *plan.calibration,
            *(each for check in steered for round in check.rounds for each in round.requests),
        ]

    def _overflows_in_file(self, overflows: list[Overflow]) -> list[Overflow] | None:
        """Return None if that cannot be seen. A value that is asked for is rounded to its type."""
        artifact = self.session.artifact
        values = artifact and artifact.file.inner_values()
        if not (artifact and values):
            return None
        binding = artifact.runner.binding
        found = []
        try:
            exposed = values.exposing(values.names())
            for each in overflows:
                inputs = each.request if binding is self.session.binding else each.inputs
                inner = exposed.run(binding.outgoing(inputs))
                if any(_has_overflowed(array, each.inputs) for array in inner.values()):
                    found.append(each)
        except ModelError:
            return None
        return found


def _has_overflowed(value: object, inputs: Arrays) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype != np.float16:
        return False
    if np.isposinf(value).any() or np.isnan(value).any():
        return True
    # Scores that an attention mask has hidden may rightly be minus infinity.
    lengths = {array.shape[-1] for array in inputs.values() if array.dtype.kind in "ib"}
    queries, keys = [1, 1, *value.shape][-2:]
    may_be_masked = bool(lengths) and (keys in lengths or queries in (1, keys))
    return bool(np.isneginf(value).any()) and not may_be_masked


def _advice(layers: tuple[str, ...]) -> str:
    if not layers:
        return "No set of its layers in fp32 mends that, so serve it in fp32."
    return f"It is right with these layers in fp32: {', '.join(layers)}."
