"""Hold a deployment to a golden file, or record that file from one that has passed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tritonproof.core.check_names import CheckName
from tritonproof.core.results import CheckResult, Diagnosis, decide
from tritonproof.validation import golden
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.modality import Modality


@dataclass
class GoldenCheck(Check):
    """Compares the served answers with those in a golden file."""

    files: golden.GoldenFiles
    modality: Modality
    name = CheckName.GOLDEN
    needs = ("deployment",)

    def run(self, context: CheckContext) -> CheckResult:
        precision = context.run.standard.precision(
            self.modality.implied_precision(context.client)
        ).name
        if context.open_session:
            precision = context.session.precision.name
        recorded = self.files.read(precision)
        golden.require_same_data(recorded, self.files.path(precision), context.examples)
        result = golden.compare(recorded, _served_answers(self.modality, context, tie=0))
        if result.status == "fail" and not context.has_failed:
            reason = "If the change is meant, record it with --update-golden."
            diagnosis = Diagnosis("unknown", reason, hints=tuple(result.figures["diff"]))
            result = replace(result, diagnosis=diagnosis)
        if not context.run.golden_only:
            return result
        return replace(
            result,
            examples=result.compared,
            headline=result.detail,
            sections={"precision": precision},
            notes=("No reference was loaded, and no probes were sent.", *result.notes),
        )


@dataclass
class GoldenRecording(Check):
    """Writes the golden file. It runs last, since only a model that passes may be recorded."""

    files: golden.GoldenFiles
    modality: Modality
    # The keys of a spec that a run with no reference needs to encode the examples again.
    settings: Mapping[str, Any]
    name = CheckName.GOLDEN

    def run(self, context: CheckContext) -> CheckResult:
        verdict = decide(context.results)
        accepted = verdict == "inconclusive" and context.run.standard.accept_inconclusive
        if not (verdict == "pass" or accepted):
            return CheckResult(self.name, "skipped", "only a model that passes is recorded")
        applied = context.log.applied_curves(context.session.comparator.tolerances)
        # Two right exports can each be a whole tolerance from the reference, on opposite sides.
        curves = {part: curve.times(2) for part, curve in applied.items()}
        tie = max((curve.steps[-1][1] for curve in curves.values()), default=0)
        recorded = golden.record(
            context.session.precision.name,
            {**self.settings, **context.session.settled_keys(), "task": context.run.task.name},
            curves,
            context.examples,
            _served_answers(self.modality, context, tie),
        )
        count = len(recorded.examples)
        detail = f"{count} examples were recorded in {self.files.write(recorded)}"
        notes = (f"{detail}.", *golden.limits_of(recorded))
        return CheckResult(self.name, "pass", detail, count, notes=notes)


def _served_answers(
    modality: Modality, context: CheckContext, tie: float
) -> Iterator[golden.Answer]:
    for example in context.examples[: golden.MAX_EXAMPLES]:
        yield modality.golden_answer(context.client, example, tie)
