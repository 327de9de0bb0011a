"""The result of a run, as plain data. docs/reports.md describes every key."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any
from unittest import SkipTest

from tritonproof.core.results import Json, Verdict
from tritonproof.redaction import redact, redact_values

SCHEMA_VERSION = 1
BENCHMARK_ONLY = "benchmark-only mode: nothing is compared with a reference"
_EXIT_CODES = {"pass": 0, "unchecked": 0, "fail": 1, "error": 3, "inconclusive": 4}


@dataclass
class Report:
    """What a run found. Its attributes are the keys of report.json.

    `Draft.build` makes it, and nothing in this package changes one afterwards.
    """

    name: str
    verdict: Verdict
    summary: str
    version: int | None = None
    examples: int = 0
    checks: list[Json] = field(default_factory=list)
    metrics: Json = field(default_factory=lambda: {"reference": {}, "served": {}})
    agreement: dict[str, float] = field(default_factory=dict)
    diagnosis: Json | None = None
    benchmark: list[Json] = field(default_factory=list)
    precision: str | None = None
    # The generation config that both sides used.
    generation: Json = field(default_factory=dict)
    tolerances: Json = field(default_factory=dict)
    quality: Json | None = None
    divergence: Json | None = None
    differences: list[Json] = field(default_factory=list)
    observations: list[Json] = field(default_factory=list)
    limits: Json = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    server: Json = field(default_factory=dict)
    reference: Json = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    seed: int | None = None
    # Whether `check` published the version. None where nothing was to be published.
    published: bool | None = None
    report_dir: str | None = None
    # One entry for each URL that was given.
    replicas: list[Json] = field(default_factory=list)
    # What stays served, after a `check` that published nothing.
    serving: Json | None = None
    # What was exercised, against what the deployment accepts.
    coverage: Json = field(default_factory=dict)
    # What the user said need not be compared.
    ignored: list[str] = field(default_factory=list)
    # How the deployment differs from a reference that is a deployment too.
    changes: Json = field(default_factory=dict)
    # Both sides' speed at each load, if it was asked for.
    speed: list[Json] = field(default_factory=list)
    # Every config that `tune` measured, and the fastest of them that passed.
    candidates: list[Json] = field(default_factory=list)
    best: Json | None = None
    # Each distinct fault. `diagnosis` describes the first.
    findings: list[Json] = field(default_factory=list)
    # Some pictures on which the two sides differ, with the answer of each.
    pictures: list[Json] = field(default_factory=list)
    # For a whole repository, the verdict on each model.
    models: list[Json] = field(default_factory=list)
    # When the pass was earned, if this is a recorded one that was given again.
    earned: str | None = None

    @property
    def exit_code(self) -> int:
        """The code with which the command line would end after this run."""
        if self.models:
            return worst_exit_code(model["exit_code"] for model in self.models)
        # An inconclusive version is only ever published because the user accepted that.
        return 0 if self.published else _EXIT_CODES[self.verdict]

    def to_dict(self) -> Json:
        """Return the contents of report.json."""
        return {"schema_version": SCHEMA_VERSION, **redact_values(_finite(asdict(self)))}

    def assert_passed(self) -> None:
        """Raise AssertionError with the diagnosis, unless the verdict is `pass`.

        An unchecked run raises SkipTest instead, which pytest and unittest show as a skip.
        """
        __tracebackhide__ = True
        if self.verdict == "unchecked":
            raise SkipTest(BENCHMARK_ONLY)
        if self.verdict != "pass":
            raise AssertionError(failure_text(self))

    def __str__(self) -> str:
        from tritonproof.reports.terminal import render

        return render(self.to_dict())

    def __repr__(self) -> str:
        return f"<Report {redact(self.name)}: {self.verdict}>"


def worst_exit_code(codes: Iterable[int]) -> int:
    """A wrong model is the most certain news, and an inconclusive one the least."""
    present = set(codes)
    return next((code for code in (1, 3, 2, 4) if code in present), 0)


def failure_text(report: Report) -> str:
    """Return the terminal's text for a failure, followed by the end of the server's log."""
    log = report.server.get("log")
    return f"{report}\nEnd of Triton's log:\n{redact(log)}" if log else str(report)


def from_dict(data: Json) -> Report:
    """Rebuild a report from what `Report.to_dict` gave."""
    return Report(**{key: value for key, value in data.items() if key != "schema_version"})


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
