"""Build a report, once, from the results of its checks."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from tritonproof.reports.report import Report
from tritonproof.reports.results import CheckResult, Diagnosis, Json, decide


def build_report(
    name: str,
    results: Sequence[CheckResult],
    *,
    investigation: Diagnosis | None = None,
    measuring_only: bool = False,
    caveat: str | None = None,
    notes: Sequence[str] = (),
    **facts: Any,
) -> Report:
    """Return the report of a run.

    `investigation` explains the failed requests, and outranks what single checks say. `caveat`
    ends the summary. `facts` are the keys of the report that no check decides, such as `server`.
    """
    diagnosis = _diagnosis(results, investigation)
    summary = diagnosis["problem"] if diagnosis else _summary(results)
    return Report(
        name,
        decide(results, measuring_only=measuring_only),
        f"{summary} ({caveat})" if caveat else summary,
        examples=max((result.examples for result in results), default=0),
        checks=[result.to_dict() for result in results],
        diagnosis=diagnosis,
        quality=_quality(results),
        notes=[*notes, *(note for result in results for note in result.notes)],
        **facts | _sections(results),
    )


def _summary(results: Sequence[CheckResult]) -> str:
    doubts = [result.detail for result in results if result.status == "inconclusive"]
    headlines = [result.headline for result in results if result.headline]
    return (doubts or headlines or ["no answer was compared"])[-1]


def _diagnosis(results: Sequence[CheckResult], investigation: Diagnosis | None) -> Json | None:
    """A later finding is the more telling one, and the earlier ones stay as hints."""
    failed = [result for result in results if result.status == "fail"]
    if not failed:
        return None
    found = [
        replace(result.diagnosis, problem=result.diagnosis.problem or result.detail)
        for result in failed
        if result.diagnosis
    ]
    found += [investigation] if investigation else []
    if not found:
        reason = f"The check '{failed[0].name}' failed, and names no cause."
        found = [Diagnosis("unknown", reason, failed[0].detail)]
    *earlier, last = found
    last = last.hinting(*(f"Also: {each.problem}." for each in earlier))
    if staged := next((each for each in found if each.pipeline_stage), None):
        last = replace(last, pipeline_stage=staged.pipeline_stage, stage_model=staged.stage_model)
    return asdict(last) | {"hints": list(last.hints), "layers": list(last.layers)}


def _quality(results: Sequence[CheckResult]) -> Json | None:
    """The first judgement of quality that did not pass, or else the last."""
    judged = [result for result in results if result.judges_quality]
    doubtful = [result for result in judged if result.status != "pass"]
    return (doubtful[0] if doubtful else judged[-1]).to_dict() if judged else None


def _sections(results: Sequence[CheckResult]) -> Json:
    """A later check adds to a mapping, such as `metrics`, and replaces anything else."""
    sections: Json = {}
    for result in results:
        for key, value in result.sections.items():
            sections[key] = sections.get(key, {}) | value if isinstance(value, dict) else value
    return sections
