"""What a check found, and the one function that turns such results into a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

Json = dict[str, Any]
Status = Literal["pass", "fail", "inconclusive", "skipped"]
Verdict = Literal["pass", "fail", "inconclusive", "error", "unchecked"]
# A wrong model is certain news, so it outranks one that could not be checked.
WORST_FIRST: tuple[Verdict, ...] = ("fail", "error", "inconclusive", "pass", "unchecked")


@dataclass(frozen=True)
class Diagnosis:
    """One fault, and where it comes from. docs/reference/reports.md describes each field."""

    stage: str
    reason: str
    # What went wrong, in one line. It defaults to the detail of the check that failed.
    problem: str | None = None
    trigger: str | None = None
    hints: tuple[str, ...] = ()
    # In a pipeline: the number of the first stage that is wrong, and its model or file.
    pipeline_stage: int | None = None
    stage_model: str | None = None
    # In an ensemble: the model of the first step that is wrong.
    step: str | None = None
    module: str | None = None
    layers: tuple[Json, ...] = ()
    # For an overflow in fp16: the modules that mend it if they are kept in fp32.
    fp32_layers: tuple[str, ...] = ()
    # Whether the server's merging of requests is the trigger. A report has that only in words.
    only_when_merged: bool = False
    # "values", "shape", "error" or "declaration". It defaults to the name of the check that failed.
    kind: str | None = None
    # How many answers show it.
    count: int = 1
    # The smallest input that was found to show it, and what the server said below its error.
    input: str | None = None
    traceback: str | None = None
    # The picture in a request that shows it, as an entry of the report's `pictures`.
    picture: Json | None = field(default=None, compare=False, repr=False)
    # A `SavedCase` that shows it again.
    case: Any = field(default=None, compare=False, repr=False)

    def hinting(self, *hints: str) -> "Diagnosis":
        """Return a copy with these hints after its own."""
        return replace(self, hints=(*self.hints, *hints))


@dataclass(frozen=True)
class Unaccounted:
    """Something that was not compared. Unless the user ignores it by name, the run cannot pass."""

    name: str
    # What it is, and why it was not compared.
    why: str


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check. A pass that compared nothing becomes `inconclusive`."""

    name: str
    status: Status
    # What was seen, or why the check was skipped.
    detail: str
    # How many responses, files or measurements the status rests on.
    compared: int = 0
    # How many of the user's examples were among them.
    examples: int = 0
    # More keys for this check's entry in the report.
    figures: Mapping[str, Any] = field(default_factory=dict)
    # The top-level keys of the report that this check fills in, such as `metrics`.
    sections: Mapping[str, Any] = field(default_factory=dict)
    # More files for the report folder, by name.
    files: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # What it could not test, as phrases for the report's `coverage`.
    untested: tuple[str, ...] = ()
    unaccounted: tuple[Unaccounted, ...] = ()
    # The report's summary, if nothing fails and no later check offers one.
    headline: str | None = None
    # Whether it measures task quality, and so may stand as the report's `quality`.
    judges_quality: bool = False
    # The cause, in case the check failed.
    diagnosis: Diagnosis | None = None

    def __post_init__(self) -> None:
        if self.status not in get_args(Status):
            raise ValueError(f"'{self.status}' is not one of {', '.join(get_args(Status))}")
        if self.status == "pass" and self.compared < 1:
            object.__setattr__(self, "status", "inconclusive")
            object.__setattr__(self, "detail", f"nothing was compared ({self.detail})")

    def to_dict(self) -> Json:
        """Return this check's entry in the report."""
        own = {"name": str(self.name), "status": self.status, "detail": self.detail}
        return {**own, "compared": self.compared, **self.figures, **own}


def pass_if(condition: bool) -> Status:
    """Return the status of a check that has no third outcome."""
    return "pass" if condition else "fail"


def decide(
    results: Sequence[CheckResult], *, measuring_only: bool = False, cut_short: bool = False
) -> Verdict:
    """Return the verdict that these results earn.

    A model passes only if a passing check compared its answers to some of the user's examples.
    A run that was `measuring_only` is `unchecked` where another would pass. One that was
    `cut_short` by the machine or by its input says nothing of the model.
    """
    if cut_short:
        return "error"
    statuses = {result.status for result in results}
    if "fail" in statuses:
        return "fail"
    if "inconclusive" in statuses:
        return "inconclusive"
    if measuring_only:
        return "unchecked"
    earned = any(result.status == "pass" and result.examples for result in results)
    return "pass" if earned else "inconclusive"
