"""Hold a deployment to a golden file, or record that file from one that has passed."""

from dataclasses import replace

from tritonproof.reports.results import CheckResult, Diagnosis, decide
from tritonproof.validation import golden
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.target import ValidationTarget


def golden_checks(target: ValidationTarget) -> list[Check]:
    """Return the golden check that the spec asks for, if any. Raises InputError for a bad file."""
    spec = target.spec
    if not spec.golden:
        return []
    if spec.update_golden:
        return [GoldenRecording()]
    recorded = golden.read(spec)
    golden.require_same_data(recorded, spec, target.examples)
    return [GoldenCheck(recorded)]


class GoldenCheck(Check):
    """Compares the served answers with those in a golden file."""

    name = "golden"
    needs = ("deployment",)

    def __init__(self, recorded: golden.Golden) -> None:
        self._recorded = recorded

    def run(self, context: CheckContext) -> CheckResult:
        result = golden.compare(self._recorded, _served_entries(context, tie=0))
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
            sections={"precision": self._recorded.precision},
            notes=("No reference was loaded, and no probes were sent.",),
        )


class GoldenRecording(Check):
    """Writes the golden file. It runs last, since only a model that passes may be recorded."""

    name = "golden"

    def run(self, context: CheckContext) -> CheckResult:
        spec = context.spec
        verdict = decide(context.results)
        if not (verdict == "pass" or (verdict == "inconclusive" and spec.accept_inconclusive)):
            return CheckResult(self.name, "skipped", "only a model that passes is recorded")
        applied = context.log.applied_curves(context.session.comparator.tolerances)
        # Two right exports can each be a whole tolerance from the reference, on opposite sides.
        curves = {part: curve.times(2) for part, curve in applied.items()}
        entries = _served_entries(
            context, tie=max((c.steps[-1][1] for c in curves.values()), default=0)
        )
        session = context.session
        golden.write(context.target, session.precision.name, curves, entries, session.settled_keys)
        detail = f"{len(entries)} examples were recorded in {golden.path_of(spec)}"
        return CheckResult(self.name, "pass", detail, len(entries), notes=(f"{detail}.",))


def _served_entries(context: CheckContext, tie: float) -> list[golden.Entry]:
    return [
        context.validator.golden_entry(context.deployment, example, tie)
        for example in context.examples[: golden.MAX_EXAMPLES]
    ]
