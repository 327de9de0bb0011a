"""The result of a run, as plain data. The docstrings of its keys go into the manual."""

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
    """The model that was run."""
    verdict: Verdict
    """`pass`, `fail`, `inconclusive` or `error`. It is `unchecked` for a benchmark that compared
    nothing, and for a deployment that was only compared with itself."""
    summary: str
    """The result in one line."""
    version: int | None = None
    """The version that answered."""
    examples: int = 0
    """How many examples were compared."""
    checks: list[Json] = field(default_factory=list)
    """An entry for each check."""
    metrics: Json = field(default_factory=lambda: {"reference": {}, "served": {}})
    """The task's metrics on the labelled examples, under `reference`, `served` and `teacher`.
    Shares run from 0 to 100, except that pass@k runs from 0 to 1."""
    agreement: dict[str, float] = field(default_factory=dict)
    """How far the two sides agree on all the examples, from 0 to 100."""
    diagnosis: Json | None = None
    """The first finding of a failure. It has `problem`, `stage` and `reason`. Where they are known,
    it also has `trigger`, `hints`, `pipeline_stage`, `stage_model`, `step`, `module`, `layers` and
    `replay`."""
    benchmark: list[Json] = field(default_factory=list)
    """An entry for each level of load."""
    precision: str | None = None
    """The precision that the model was judged at."""
    generation: Json = field(default_factory=dict)
    """The generation config that both sides used."""
    tolerances: Json = field(default_factory=dict)
    """For each output, `error`, `allowed`, `margin` and `reason` describe the response that came
    closest to its tolerance, or went furthest past it. `margin` is `allowed` divided by `error`, so
    it is under 1 on a failure. Each output also has `largest_error` and `reference_rounding`."""
    quality: Json | None = None
    """Where quality was judged: `metric`, `ratio`, `interval`, `margin`, `clusters` and
    `examples_needed`. The interval ends no higher than the ratio that a perfect score on this data
    would give. An upper end past 2 bounds nothing, and is `null`."""
    divergence: Json | None = None
    """For a generating model below fp32: the mean `kl` and the share `top1` of equal best tokens
    over its `positions`, with `kl_interval` and `top1_interval`. `kl_on_given_text` leaves the
    engine's own answers out. `simulated` names the reference's copy that has `simulated_kl`.
    `unseen_mass` is the probability that the engine did not list, and `kl_with_tail` an estimate
    with it."""
    differences: list[Json] = field(default_factory=list)
    """The first 100 examples whose answers differ."""
    observations: list[Json] = field(default_factory=list)
    """For each request, its `rows`, its `length`, and its error divided by its tolerance (`ratio`).
    Long data is thinned out."""
    limits: Json = field(default_factory=dict)
    """The limits that the spec declared."""
    notes: list[str] = field(default_factory=list)
    """Sentences on what else a reader should know."""
    server: Json = field(default_factory=dict)
    """The server's version and backends, with its `device` and `tf32` setting."""
    reference: Json = field(default_factory=dict)
    """The same for the reference. `runtime` says what ran it: `torch`, `poptorch`, `callable`,
    `scikit-learn`, `onnxruntime`, `deployment` or the name of a plugin."""
    libraries: dict[str, str] = field(default_factory=dict)
    """The versions of Python and of the libraries that can change a result."""
    seed: int | None = None
    """The seed of the probes."""
    published: bool | None = None
    """Whether `check` or `tune` published the version. Other commands leave it `null`."""
    report_dir: str | None = None
    """Where the files went."""
    replicas: list[Json] = field(default_factory=list)
    """An entry for each URL that was given."""
    serving: Json | None = None
    """After a `check` that published nothing: the `version` that the repository still serves, its
    `verdict`, and a sentence in `detail`."""
    coverage: Json = field(default_factory=dict)
    """`exercised` and `accepted` each have `lengths`, `batch_sizes`, `ids` and `outputs`, where
    those apply. `untested` lists the phrases that a pass prints on one line. `scripts` has the
    lines of each script that never ran. `unaccounted` has the names that were neither compared nor
    ignored. `cut_short` counts, for each check, the requests or examples that were not sent once
    the model had failed."""
    ignored: list[str] = field(default_factory=list)
    """The names that you said need not be compared."""
    changes: Json = field(default_factory=dict)
    """Against another deployment, the differences in the `signature`, the `config` and the
    `server`, each as `{key, reference, served}`."""
    speed: list[Json] = field(default_factory=list)
    """With `--compare-speed`, both sides' speed at each load."""
    candidates: list[Json] = field(default_factory=list)
    """Every config that `tune` measured. Each has its `triton_config`, `precision`, `throughput`,
    `latency_ms`, `clients` and `verdict`. A finalist has its `gain` over the present config, and a
    rejected one its `diagnosis`."""
    best: Json | None = None
    """The fastest of those that passed."""
    findings: list[Json] = field(default_factory=list)
    """Each distinct fault."""
    pictures: list[Json] = field(default_factory=list)
    """Up to 8 examples' pictures on which the sides differ most, and one for each finding. Each has
    a `title`, its `width` and `height`, a small `jpeg` in base64, and the `reference` and `served`
    answers as `{text, boxes}`."""
    models: list[Json] = field(default_factory=list)
    """From `validate --all`, each model's `name`, `verdict`, `exit_code`, `summary`, `report_dir`
    and `seconds`. `change` is `new` or the first file that differs from the base, and `breaking`
    lists the changes of signature that could break a client."""
    earned: str | None = None
    """When the pass was earned, if nothing had changed and `check` gave a recorded one again."""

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
