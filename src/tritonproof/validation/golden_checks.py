"""Hold a deployment to a golden file, or record that file from one that has passed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tritonproof.errors import InputError
from tritonproof.reports.results import CheckResult, Diagnosis, decide
from tritonproof.spec import Spec
from tritonproof.spec.fields import SOURCE_KEYS
from tritonproof.validation import golden
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.target import ValidationTarget


def require_golden_settings(spec: Spec) -> None:
    """Refuse golden flags that lack a file, or that contradict each other."""
    if (spec.golden_only or spec.update_golden) and not spec.golden:
        raise InputError("No golden file is named. Add --golden FILE.")
    if spec.golden_only and spec.update_golden:
        raise InputError(
            "Outputs are recorded only once they match the reference. Drop --golden-only."
        )


def golden_checks(target: ValidationTarget) -> list[Check]:
    """Return the golden check that the spec asks for, if any. Raises InputError for a bad file.

    A precision that the spec leaves unsaid is only known once the deployment has answered.
    """
    spec = target.spec
    if not spec.golden:
        return []
    files = golden.GoldenFiles(spec.golden)
    if spec.update_golden:
        if spec.precision:
            files.require_replaceable(spec.precision)
        return [GoldenRecording(files)]
    recorded = files.read(spec.precision)
    if spec.precision or files.is_one_file:
        golden.require_same_data(recorded, files.path(recorded.precision), target.examples)
    return [GoldenCheck(files)]


@dataclass
class GoldenCheck(Check):
    """Compares the served answers with those in a golden file."""

    files: golden.GoldenFiles
    name = "golden"
    needs = ("deployment",)

    def run(self, context: CheckContext) -> CheckResult:
        precision = _precision(context)
        recorded = self.files.read(precision)
        golden.require_same_data(recorded, self.files.path(precision), context.examples)
        result = golden.compare(recorded, _served_answers(context, tie=0))
        if result.status == "fail" and not context.has_failed:
            reason = "If the change is meant, record it with --update-golden."
            diagnosis = Diagnosis("unknown", reason, hints=tuple(result.figures["diff"]))
            result = replace(result, diagnosis=diagnosis)
        if not context.spec.golden_only:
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
    name = "golden"

    def run(self, context: CheckContext) -> CheckResult:
        verdict = decide(context.results)
        accepted = verdict == "inconclusive" and context.spec.accept_inconclusive
        if not (verdict == "pass" or accepted):
            return CheckResult(self.name, "skipped", "only a model that passes is recorded")
        applied = context.log.applied_curves(context.session.comparator.tolerances)
        # Two right exports can each be a whole tolerance from the reference, on opposite sides.
        curves = {part: curve.times(2) for part, curve in applied.items()}
        tie = max((curve.steps[-1][1] for curve in curves.values()), default=0)
        recorded = golden.record(
            _precision(context),
            _settings(context),
            curves,
            context.examples,
            _served_answers(context, tie),
        )
        count = len(recorded.examples)
        detail = f"{count} examples were recorded in {self.files.write(recorded)}"
        notes = (f"{detail}.", *golden.limits_of(recorded))
        return CheckResult(self.name, "pass", detail, count, notes=notes)


def _precision(context: CheckContext) -> str:
    """The precision that the deployment is judged at, which is the one that names its file."""
    if context.open_session:
        return context.session.precision.name
    return context.spec.precision or context.validator.declared_precision(context.deployment)


def _settings(context: CheckContext) -> dict[str, Any]:
    """The keys of a spec that a run with no reference needs to encode the examples again."""
    task = context.target.task
    # A black box has no say in how examples are encoded, and its URL may hold a password.
    unused = {"model", "example_inputs"} if task.black_box else set()
    settings = context.spec.model_dump(
        mode="json", include={*SOURCE_KEYS, "task_options"} - unused, exclude_defaults=True
    )
    return {**settings, **context.session.settled_keys, "task": task.name}


def _served_answers(context: CheckContext, tie: float) -> Iterator[golden.Answer]:
    for example in context.examples[: golden.MAX_EXAMPLES]:
        yield context.validator.golden_answer(context.deployment, example, tie)
