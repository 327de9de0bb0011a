"""Gather what a run has found, and build its report from that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import zip_longest
from typing import Any

from tritonproof.core.results import CheckResult, Diagnosis, Json, Verdict, decide
from tritonproof.reports.report import Report

_FINDING_ONLY = ("kind", "count", "input", "traceback")
_DIAGNOSIS_KEYS = (
    "stage",
    "reason",
    "trigger",
    "hints",
    "pipeline_stage",
    "stage_model",
    "step",
    "module",
    "layers",
)


@dataclass(frozen=True)
class Draft:
    """The results of a run so far. It holds no verdict, so only a result can change that."""

    name: str
    results: Sequence[CheckResult] = ()
    # One for each cause of failed requests. They come before what single checks say.
    investigations: Sequence[Diagnosis] = ()
    measuring_only: bool = False
    # What ended the run, if that was no fault of the model.
    error: str | None = None
    # What the summary ends with.
    caveat: str | None = None
    # A command's own summary, in place of the one that the results give.
    summary: str | None = None
    # These stand before and after the notes of the results.
    opening_notes: Sequence[str] = ()
    closing_notes: Sequence[str] = ()
    # For each finding, the command that replays its saved case.
    replays: Sequence[str | None] = ()
    # The keys of the report that no check decides, such as `server`.
    facts: Mapping[str, Any] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        """The verdict that the results earn."""
        cut_short = self.error is not None
        return decide(self.results, measuring_only=self.measuring_only, cut_short=cut_short)

    @property
    def files(self) -> dict[str, str]:
        """More files for the report folder, by name."""
        return {name: text for result in self.results for name, text in result.files.items()}

    @property
    def findings(self) -> list[Diagnosis]:
        """Each distinct fault, with the most telling first."""
        failed = [result for result in self.results if result.status == "fail"]
        if not failed:
            return []
        # A later check knows more than an earlier one, and a wrong value outranks a wrong config.
        named = [
            _finding_of(result, result.diagnosis) for result in failed[::-1] if result.diagnosis
        ]
        named.sort(key=lambda each: each.kind == "declaration")
        found = [*self.investigations, *named]
        if not found:
            reason = f"The check '{failed[0].name}' failed, and names no cause."
            return [_finding_of(failed[0], Diagnosis("unknown", reason))]
        # The stages only say where the first fault is.
        staged = next((each for each in named if each.pipeline_stage), None)
        if staged and staged is not found[0]:
            found.remove(staged)
            found[0] = replace(
                found[0], pipeline_stage=staged.pipeline_stage, stage_model=staged.stage_model
            )
        return found

    def adding(self, *results: CheckResult, notes: Sequence[str] = (), **facts: Any) -> "Draft":
        """Return the draft with more results, notes and facts."""
        return replace(
            self,
            results=(*self.results, *results),
            closing_notes=(*self.closing_notes, *notes),
            facts={**self.facts, **facts},
        )

    def build(self) -> Report:
        """Return the report."""
        results = self.results
        findings = [
            _shown(each, replay) for each, replay in zip_longest(self.findings, self.replays)
        ]
        diagnosis = _as_diagnosis(findings[0]) if findings else None
        summary = self.error or (diagnosis["problem"] if diagnosis else _summary(results))
        if self.caveat:
            summary += f" ({self.caveat})"
        own_notes = (note for result in results for note in result.notes)
        sections = _sections(results)
        failing = (each.picture for each in self.findings if each.picture)
        sections["pictures"] = [*sections.get("pictures", ()), *failing]
        return Report(
            self.name,
            self.verdict,
            self.summary or summary,
            examples=max((result.examples for result in results), default=0),
            checks=[result.to_dict() for result in results],
            diagnosis=diagnosis,
            findings=findings,
            quality=_quality(results),
            notes=[*self.opening_notes, *own_notes, *self.closing_notes],
            **_plain({**self.facts, **sections}),
        )


def _plain(value: Any) -> Any:
    """Replace our own enumerations by their text, since a report is plain data."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.value if isinstance(value, Enum) else value


def _summary(results: Sequence[CheckResult]) -> str:
    doubts = [result.detail for result in results if result.status == "inconclusive"]
    headlines = [result.headline for result in results if result.headline]
    return (doubts or headlines or ["no answer was compared"])[-1]


def _finding_of(result: CheckResult, diagnosis: Diagnosis) -> Diagnosis:
    problem = diagnosis.problem or result.detail
    count = result.figures.get("failed", diagnosis.count)
    return replace(diagnosis, problem=problem, kind=diagnosis.kind or str(result.name), count=count)


def _shown(finding: Diagnosis, replay: str | None) -> Json:
    shown = {name: getattr(finding, name) for name in (*_FINDING_ONLY, *_DIAGNOSIS_KEYS)}
    lists = {name: list(getattr(finding, name)) for name in ("hints", "layers", "fp32_layers")}
    return {"summary": finding.problem, **shown, **lists, "replay": replay}


def _as_diagnosis(finding: Json) -> Json:
    shown = {"problem": finding["summary"]} | {name: finding[name] for name in _DIAGNOSIS_KEYS}
    return shown | {"replay": finding["replay"]} if finding["replay"] else shown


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
