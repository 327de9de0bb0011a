"""Gates on figures that the test supplies, so that no verdict depends on this machine's timing."""

import json
from collections import Counter

import pytest

from tritonproof.benchmark import gates
from tritonproof.benchmark.level import Level, Measurement
from tritonproof.benchmark.sweep import Sweep
from tritonproof.reports.building import build_report
from tritonproof.spec.fields import BenchmarkSpec

CLOSED = Level(1, "sync", 1)


def row(level=CLOSED, throughput=100, p99=50, spread=0.02, saturated=False, client_bound=False):
    return vars(level) | {
        "throughput": throughput,
        "latency_ms": dict.fromkeys(("p50", "p90", "p95", "p99", "mean"), p99),
        "requests": 100,
        "errors": 0,
        "stable": spread <= 0.1 and not saturated,
        "spread": spread,
        "saturated": saturated,
        "client_bound": client_bound,
        **dict.fromkeys(("queue_ms", "compute_ms", "mean_batch_size")),
    }


class Scripted:
    """Gives the nth level that is measured the nth spread."""

    def __init__(self, spreads, **figures):
        self.spreads = iter(spreads)
        self.figures = figures

    def measure(self, level):
        return Measurement(row(level, spread=next(self.spreads), **self.figures), Counter(), [], 0)


def report_of(source, **settings):
    results = Sweep(BenchmarkSpec(**settings), {1: source}, None).run()
    return build_report("m", results, measuring_only=True)


@pytest.mark.parametrize(
    ("spreads", "figures", "code", "words"),
    [
        ([0.3] * 9 + [0.02] * 2, {"p99": 500}, 4, "9 of 11 levels unstable"),
        ([0.02] * 10 + [0.3], {"p99": 110}, 4, "too unstable to tell"),
        ([0.3] * 2 + [0.02] * 9, {"p99": 110}, 1, "no rate down to"),
        ([0.3] * 11, {"saturated": True}, 1, "no rate down to"),
        ([0.3] * 11, {"p99": 90}, 4, "too unstable to tell"),
        ([0.3] * 11, {"p99": 50}, 0, "Met: 106 samples a second"),
    ],
)
def test_search_is_firm_only_where_its_levels_are(spreads, figures, code, words):
    report = report_of(Scripted(spreads, **figures), latency_bound=100)
    assert (len(report.benchmark), report.exit_code) == (11, code)
    assert words in str(report)


@pytest.mark.parametrize(
    ("gate", "figures", "status"),
    [
        ({"max_p99": 45}, {}, "fail"),
        ({"max_p99": 51}, {}, "pass"),
        ({"max_p99": 45}, {"spread": 0.3}, "inconclusive"),
        ({"max_p99": 55}, {"spread": 0.3}, "inconclusive"),
        ({"max_p99": 30}, {"spread": 0.3}, "fail"),
        ({"max_p99": 70}, {"spread": 0.3}, "pass"),
        ({"max_p99": 70}, {"saturated": True}, "fail"),
        ({"min_throughput": 101}, {}, "fail"),
        ({"min_throughput": 110}, {"spread": 0.3}, "inconclusive"),
        ({"min_throughput": 90}, {"spread": 0.3}, "inconclusive"),
        ({"min_throughput": 140}, {"spread": 0.3}, "fail"),
        ({"min_throughput": 70}, {"spread": 0.3}, "pass"),
        ({"min_throughput": 140}, {"client_bound": True}, "inconclusive"),
    ],
)
def test_unstable_level_settles_a_gate_only_by_more_than_its_spread(gate, figures, status):
    [check] = gates.check_gates([row(**figures)], BenchmarkSpec(**gate), None)
    assert check.status == status


def test_firm_miss_is_not_hidden_by_a_worse_but_unstable_level():
    rows = [row(p99=60), row(Level(1, "sync", 8), p99=70, spread=0.9)]
    [check] = gates.check_gates(rows, BenchmarkSpec(max_p99=55), None)
    assert (check.status, "60.0 ms" in check.detail) == ("fail", True)


def test_unsettled_gate_is_not_shown_as_missed():
    report = report_of(Scripted([0.3] * 6), max_p99=45, min_throughput=110)
    assert ("Unsettled: the best" in str(report), "Missed" in str(report)) == (True, False)


@pytest.mark.parametrize(
    ("throughput", "spread", "status"),
    [
        (95, 0, "pass"),
        (80, 0, "fail"),
        (85, 0.2, "pass"),
        (50, 1.2, "inconclusive"),
        (20, 1.2, "fail"),
    ],
)
def test_regression_must_be_beyond_the_noise(tmp_path, throughput, spread, status):
    (tmp_path / "report.json").write_text(json.dumps({"benchmark": [row()]}))
    result = row(throughput=throughput, spread=spread)
    [check] = gates.check_gates([result], BenchmarkSpec(), gates.read_baseline(tmp_path))
    assert check.status == status
