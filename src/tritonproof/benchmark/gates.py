"""What a benchmark must reach: a throughput, a p99, or the figures of a saved report."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from tritonproof.benchmark.level import Level
from tritonproof.errors import InputError, first_line
from tritonproof.reports.results import CheckResult, Diagnosis, Json, pass_if
from tritonproof.spec.fields import BenchmarkSpec
from tritonproof.spec.text import read_text

# Two runs differ by more than the windows of one run do.
_LEAST_NOISE = 0.10
# An erratic run must not excuse itself.
_MOST_NOISE = 0.25
_MAX_REPORT_BYTES = 64 << 20

Baseline = dict[Level, tuple[float, float]]


def level_of(result: Json) -> Level:
    """Return the level that a row of the report was measured at."""
    return Level(result["batch_size"], result["request_type"], result["clients"], result["rate"])


def read_baseline(path: Path) -> Baseline:
    """Read a saved report, and return each level's cost (higher is worse) and its noise."""
    path = path / "report.json" if path.is_dir() else path
    try:
        results = json.loads(read_text(path, _MAX_REPORT_BYTES))["benchmark"]
        baseline = {
            level_of(r): (_cost(r), float(r["spread"] or 0))
            for r in results
            if _cost(r) < float("inf")
        }
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a report of `bench` ({first_line(error)}). Give its report.json."
        ) from error
    if not baseline:
        raise InputError(f"{path} holds no benchmark. Give a report.json that `bench` wrote.")
    return baseline


def require_shared_level(baseline: Baseline, levels: Sequence[Level]) -> None:
    """Refuse a baseline that has none of the levels which are about to be measured."""
    if not set(baseline) & set(levels):
        saved = "; ".join(map(str, baseline))
        raise InputError(f"The baseline measured other loads ({saved}). Ask for one of those.")


def check_gates(
    results: Sequence[Json], settings: BenchmarkSpec, baseline: Baseline | None
) -> Iterator[CheckResult]:
    """Yield a result for each gate that the settings or the baseline set."""
    if settings.min_throughput is not None:
        best = max(result["throughput"] for result in results)
        detail = f"the best throughput is {best:,.1f}/s (least allowed {settings.min_throughput:g})"
        yield gate("min-throughput", best >= settings.min_throughput, detail)
    if settings.max_p99 is not None:
        worst = max(results, key=p99_of)
        detail = f"p99 is {p99_of(worst):,.1f} ms at {level_of(worst)}"
        detail += f" (most allowed {settings.max_p99:g})"
        yield gate("max-p99", p99_of(worst) <= settings.max_p99, detail)
    if baseline:
        changes = [_change(result, baseline) for result in results if level_of(result) in baseline]
        excess, detail = max(changes)
        yield gate("regression", excess <= 0, detail)


def p99_of(result: Json) -> float:
    """Return a level's p99. A refused request never got its answer, so it is endlessly late."""
    lost = result["errors"] > 0.01 * (result["requests"] + result["errors"]) or result["saturated"]
    return (
        float("inf") if lost or result["latency_ms"]["p99"] is None else result["latency_ms"]["p99"]
    )


def _cost(result: Json) -> float:
    """An open loop's throughput is its rate, so there it is latency that can regress."""
    if not result["throughput"] or p99_of(result) == float("inf"):
        return float("inf")
    return float(result["latency_ms"]["p50"] if result["rate"] else 1 / result["throughput"])


def _change(result: Json, baseline: Baseline) -> tuple[float, str]:
    level = level_of(result)
    cost, noise = baseline[level]
    slower, allowed = (
        _cost(result) / cost - 1,
        min(max(_LEAST_NOISE, noise + (result["spread"] or 0)), _MOST_NOISE),
    )
    word = "slower" if slower > 0 else "faster"
    return (
        slower - allowed,
        f"{abs(slower):.0%} {word} than the baseline at {level} (noise {allowed:.0%})",
    )


def gate(name: str, met: bool, detail: str, **figures: object) -> CheckResult:
    """Return the result of one gate."""
    diagnosis = Diagnosis("serving", "A gate was missed.")
    figures |= {"gate": True}
    return CheckResult(name, pass_if(met), detail, 1, figures=figures, diagnosis=diagnosis)
