"""Hold a benchmark to its gates: a throughput, a p99, or the figures of a saved report.

An unstable level settles a gate only if it clears the limit by more than its windows differed.
A level at which the client was the bottleneck shows only the least that the model can do.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tritonproof.benchmark.level import Level
from tritonproof.benchmark.totals import CLIENT_SATURATED
from tritonproof.core.results import CheckResult, Diagnosis, Json, Status
from tritonproof.errors import InputError, first_line
from tritonproof.reports.wording import counted
from tritonproof.spec.fields import BenchmarkSpec
from tritonproof.text_files import read_text

# Two runs differ by more than the windows of one run do.
_LEAST_NOISE = 0.10
# An erratic run must not excuse itself. Noise past this can only leave the gate unsettled.
_MOST_NOISE = 0.25
# A client that is not saturated takes under 70% of a request's time, so it cannot make a figure
# worse by more than this factor.
_MOST_CLIENT_FACTOR = 4
# Nor does it delay a request by more than this many times its CPU time for those in flight.
_MOST_CLIENT_DELAY = 10
_MAX_REPORT_BYTES = 64 << 20
_SEVERITY = {"pass": 0, "inconclusive": 1, "fail": 2}
_UNSTABLE = "The timings were too unstable to tell: lengthen --window, or use a quieter machine"
_CLIENT_BOUND = (
    "The client was the bottleneck: send more rows in a request with --batch-size, or measure "
    "with more --clients from a machine with more cores"
)


@dataclass(frozen=True)
class SavedLevel:
    """One level of a saved report. A higher cost is worse."""

    cost: float
    noise: float
    client_bound: bool


Baseline = dict[Level, SavedLevel]


def level_of(result: Json) -> Level:
    """Return the level that a row of the report was measured at."""
    return Level(result["batch_size"], result["request_type"], result["clients"], result["rate"])


def read_baseline(path: Path) -> Baseline:
    """Read a saved report, and return the levels that it has a figure for."""
    path = path / "report.json" if path.is_dir() else path
    try:
        results = json.loads(read_text(path, _MAX_REPORT_BYTES))["benchmark"]
        baseline = {
            level_of(r): SavedLevel(_cost(r), float(r["spread"] or 0), bool(r["client_bound"]))
            for r in results
            if _cost(r) < math.inf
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
        yield _throughput_gate(results, settings.min_throughput)
    if settings.max_p99 is not None:
        yield _p99_gate(results, settings.max_p99)
    if baseline:
        yield _regression_gate(results, baseline)


def highest_rate_gate(tried: Sequence[Json], measured: Sequence[Json], bound: float) -> CheckResult:
    """Judge the search for the highest rate whose p99 stays under `bound` ms.

    `tried` are the search's own levels, and `measured` are all the levels of the run.
    """
    under = f"p99 under {bound:g} ms"
    met = [result for result in tried if p99_of(result) <= bound]
    if met:
        firm = [result for result in met if _p99_status(result, bound) == "pass"]
        rate = max(result["rate"] for result in firm or met)
        detail = f"{rate:g} samples a second is the highest rate found with {under}"
        if any(result["client_bound"] for result in tried if result["rate"] >= rate):
            detail += ", but the client was the bottleneck, so the model may take more"
        return _gate("highest-rate", "pass" if firm else "inconclusive", detail, rate=rate)
    if not tried:
        return _gate("highest-rate", "fail", "no request was answered at any load", rate=None)
    lowest = min(tried, key=lambda result: result["rate"])
    detail = f"no rate down to {lowest['rate']:g} a second kept {under}"
    if client_may_explain_p99(lowest, bound):
        return _gate("highest-rate", "inconclusive", detail, _CLIENT_BOUND, rate=None)
    status = _p99_status(lowest, bound)
    # Each step of the search builds on the ones before, so it is no firmer than most of them.
    unstable = sum(map(_is_unstable, measured))
    if unstable > len(measured) / 2:
        status = "inconclusive"
        detail += f", with {unstable} of {len(measured)} levels unstable"
    return _gate("highest-rate", status, detail, rate=None)


def p99_of(result: Json) -> float:
    """Return a level's p99. A refused request never got its answer, so it is endlessly late."""
    p99 = result["latency_ms"]["p99"]
    return math.inf if p99 is None or result["saturated"] or _lost_requests(result) else p99


def client_may_explain_p99(result: Json, most: float) -> bool:
    """Say whether a level's p99 is over `most`, and need not have been with a faster client."""
    delay = _MOST_CLIENT_DELAY * result["client_cpu_ms"] * (result["clients"] or 1)
    return p99_of(result) > most and _client_may_explain(result, p99_of(result) <= most + delay)


def _client_may_explain_cost(result: Json, cost: float, limit: float) -> bool:
    return cost > limit and _client_may_explain(result, cost <= _MOST_CLIENT_FACTOR * limit)


def _client_may_explain(result: Json, is_near_miss: bool) -> bool:
    """A client that kept up can cause only a near miss, and one that did not can cause any."""
    if not result["client_bound"] or _lost_requests(result):
        return False
    return is_near_miss or result["saturated"] or result["client_busy"] > CLIENT_SATURATED


def _lost_requests(result: Json) -> bool:
    return result["errors"] > 0.01 * (result["requests"] + result["errors"])


def _cost(result: Json) -> float:
    """An open loop's throughput is its rate, so there it is latency that can regress."""
    if not result["throughput"] or p99_of(result) == math.inf:
        return math.inf
    return float(result["latency_ms"]["p50"] if result["rate"] else 1 / result["throughput"])


def _throughput_gate(results: Sequence[Json], least: float) -> CheckResult:
    best = max(result["throughput"] for result in results)
    detail = f"the best throughput is {best:,.1f}/s (least allowed {least:g})"
    statuses = [_status(least, result["throughput"], _doubt(result)) for result in results]
    status = min(statuses, key=_SEVERITY.__getitem__)
    held_back = any(_client_may_explain_cost(r, least, r["throughput"]) for r in results)
    if status != "pass" and held_back:
        return _gate("min-throughput", "inconclusive", detail, _CLIENT_BOUND)
    return _gate("min-throughput", status, detail)


def _p99_gate(results: Sequence[Json], most: float) -> CheckResult:
    worst = max(results, key=lambda r: (_SEVERITY[_p99_status(r, most)], p99_of(r)))
    detail = f"p99 is {p99_of(worst):,.1f} ms at {level_of(worst)} (most allowed {most:g})"
    why = _CLIENT_BOUND if client_may_explain_p99(worst, most) else _UNSTABLE
    return _gate("max-p99", _p99_status(worst, most), detail, why)


def _p99_status(result: Json, most: float) -> Status:
    if client_may_explain_p99(result, most):
        return "inconclusive"
    return _status(p99_of(result), most, _doubt(result))


@dataclass(frozen=True)
class _Change:
    """How one level compares with the baseline's."""

    status: Status
    # By what share it is slower than the noise allows.
    excess: float
    detail: str
    why_unsettled: str
    # True if it is no slower than a saved figure which was the client's, and not the model's.
    proves_nothing: bool


def _regression_gate(results: Sequence[Json], baseline: Baseline) -> CheckResult:
    changes = [_change(r, baseline[level_of(r)]) for r in results if level_of(r) in baseline]
    telling = [each for each in changes if not each.proves_nothing]
    worst = max(telling or changes, key=lambda each: (_SEVERITY[each.status], each.excess))
    if not telling:
        why = f"The baseline is not the model's. {_CLIENT_BOUND}"
        return _gate("regression", "inconclusive", worst.detail, why)
    detail = worst.detail
    if left_out := len(changes) - len(telling):
        detail += (
            f", not counting {counted(left_out, 'level')} where the client limited the baseline"
        )
    return _gate("regression", worst.status, detail, worst.why_unsettled)


def _change(result: Json, saved: SavedLevel) -> _Change:
    slower = _cost(result) / saved.cost - 1
    noise = saved.noise + (result["spread"] or 0)
    allowed = min(max(_LEAST_NOISE, noise), _MOST_NOISE)
    word = "slower" if slower > 0 else "faster"
    detail = (
        f"{abs(slower):.0%} {word} than the baseline at {level_of(result)} (noise {allowed:.0%})"
    )
    status = _status(1 + slower, 1 + allowed, max(noise - allowed, 0))
    why = _UNSTABLE
    if _client_may_explain_cost(result, 1 + slower, 1 + allowed):
        status, why = "inconclusive", _CLIENT_BOUND
    proves_nothing = status == "pass" and saved.client_bound
    return _Change(status, slower - allowed, detail, why, proves_nothing)


def _is_unstable(result: Json) -> bool:
    """A level that fell behind for good is no accident of timing, though it never settled."""
    return not result["stable"] and not result["saturated"]


def _doubt(result: Json) -> float:
    """Return the share by which a level's figures may be off."""
    if not _is_unstable(result):
        return 0
    return math.inf if result["spread"] is None else result["spread"]


def _status(value: float, limit: float, doubt: float) -> Status:
    """Say whether `value` is within `limit`, where either may be off by the share `doubt`."""
    if value == math.inf or not limit or value > limit * (1 + doubt):
        return "fail"
    return "pass" if value * (1 + doubt) <= limit else "inconclusive"


def _gate(
    name: str, status: Status, detail: str, why_unsettled: str = _UNSTABLE, **figures: object
) -> CheckResult:
    if status == "inconclusive":
        detail += f". {why_unsettled}"
    diagnosis = Diagnosis("serving", "A gate was missed.")
    return CheckResult(
        name, status, detail, 1, figures=figures | {"gate": True}, diagnosis=diagnosis
    )
