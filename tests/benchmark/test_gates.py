"""Gates on figures that the test supplies, so that no verdict depends on this machine's timing."""

import json
from collections import Counter

import pytest

from tritonproof.benchmark import gates
from tritonproof.benchmark.level import Level, Measurement
from tritonproof.benchmark.sweep import Sweep
from tritonproof.reports.building import Draft
from tritonproof.spec.fields import BenchmarkSpec

CLOSED = Level(1, "sync", 1)
BOUND = {"client_bound": True}
FLAT_OUT = BOUND | {"client_busy": 0.9}


def row(level=CLOSED, throughput=100, p99=50, spread=0.02, saturated=False, **others):
    return vars(level) | {
        "throughput": throughput,
        "latency_ms": dict.fromkeys(("p50", "p90", "p95", "p99", "mean"), p99),
        "requests": 100,
        "errors": 0,
        "stable": spread <= 0.1 and not saturated,
        "spread": spread,
        "saturated": saturated,
        "client_bound": False,
        "client_busy": 0.3,
        "client_cpu_ms": 3,
        **dict.fromkeys(("queue_ms", "compute_ms", "mean_batch_size")),
        **others,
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
    return Draft("m", results, measuring_only=True).build()


@pytest.mark.parametrize(
    ("spreads", "figures", "code", "words"),
    [
        ([0.3] * 9 + [0.02] * 2, {"p99": 500}, 4, "9 of 11 levels unstable"),
        ([0.02] * 10 + [0.3], {"p99": 110}, 4, "too unstable to tell"),
        ([0.3] * 2 + [0.02] * 9, {"p99": 110}, 1, "no rate down to"),
        ([0.3] * 11, {"saturated": True}, 1, "no rate down to"),
        ([0.3] * 11, {"p99": 90}, 4, "too unstable to tell"),
        ([0.3] * 11, {"p99": 50}, 0, "Met: 106 samples a second"),
        ([0.02] * 11, BOUND | {"p99": 50}, 0, "so the model may take more"),
        ([0.02] * 11, BOUND | {"p99": 110}, 4, "The client was the bottleneck"),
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
        ({"min_throughput": 90}, BOUND, "pass"),
        ({"min_throughput": 140}, BOUND, "inconclusive"),
        ({"min_throughput": 1000}, BOUND, "fail"),
        ({"min_throughput": 1000}, FLAT_OUT, "inconclusive"),
        ({"max_p99": 51}, BOUND, "pass"),
        ({"max_p99": 30}, BOUND, "inconclusive"),
        ({"max_p99": 5}, BOUND, "fail"),
        ({"max_p99": 70}, FLAT_OUT | {"saturated": True}, "inconclusive"),
        ({"max_p99": 70}, FLAT_OUT | {"errors": 50}, "fail"),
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


@pytest.mark.parametrize(
    ("saved", "now", "status"),
    [
        ({}, BOUND, "pass"),
        ({}, BOUND | {"throughput": 70}, "inconclusive"),
        ({}, BOUND | {"throughput": 10}, "fail"),
        (BOUND, {}, "inconclusive"),
        (BOUND, {"throughput": 70}, "fail"),
    ],
)
def test_clients_figure_is_not_compared_as_the_models(tmp_path, saved, now, status):
    (tmp_path / "report.json").write_text(json.dumps({"benchmark": [row(**saved)]}))
    [check] = gates.check_gates([row(**now)], BenchmarkSpec(), gates.read_baseline(tmp_path))
    assert check.status == status
    assert ("client was the bottleneck" in check.detail) == (status == "inconclusive")


def test_other_levels_settle_a_baseline_that_the_client_limited_in_part(tmp_path):
    rows = [row(**BOUND), row(Level(1, "sync", 8))]
    (tmp_path / "report.json").write_text(json.dumps({"benchmark": rows}))
    [check] = gates.check_gates(rows, BenchmarkSpec(), gates.read_baseline(tmp_path))
    assert (check.status, "not counting 1 level" in check.detail) == ("pass", True)
