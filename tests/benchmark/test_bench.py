"""Models that sleep for known times, so that no assertion depends on this machine's speed."""

import csv
import json
from pathlib import Path

import pytest

import tritonproof
from tests.support import deployments as deploy
from tritonproof.benchmark import level
from tritonproof.benchmark.windows import Windows
from tritonproof.runners.torch_runner import TorchRunner

QUICK = ["--window", 0.1]


def sleeping(seconds):
    return f"def answer(self, feed):\n    time.sleep({seconds})\n    return {{'y': feed['x']}}"


def test_benchmark_only_measures_every_level_and_loads_no_reference(exported, cli, monkeypatch):
    monkeypatch.setattr(TorchRunner, "run", lambda *_: pytest.fail("the reference ran"))
    result = cli("validate", "qa", "--benchmark-only", "--window", 0.05, "--report-dir", "out")
    assert (result.code, result.out.startswith("UNCHECKED"), "PASS" in result.out) == (
        0,
        True,
        False,
    )
    report = json.loads(Path("out/report.json").read_text())
    assert (report["verdict"], report["examples"]) == ("unchecked", 0)
    levels = [(row["request_type"], row["clients"]) for row in report["benchmark"]]
    assert levels == [(kind, clients) for kind in ("sync", "async") for clients in (1, 4, 8)]
    for row in report["benchmark"]:
        assert 0 < row["latency_ms"]["p50"] <= row["latency_ms"]["p99"]
        assert row["throughput"] > 0 == row["errors"]
        assert row["compute_ms"] > 0 <= row["queue_ms"]
    with Path("out/benchmark.csv").open() as file:
        assert next(csv.reader(file))[:3] == ["Concurrency", "Inferences/Second", "Client Send"]
    assert "Latency against throughput" in Path("out/report.html").read_text()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_figures_agree_with_a_known_service_time(root, protocol):
    deploy.identity_model(root, sleeping(0.01), dynamic_batching=None)
    settings = {
        "clients": 4,
        "request_types": "async",
        "batch_sizes": 2,
        "window": 0.2,
        "max_windows": 3,
    }
    [row] = tritonproof.bench(
        "identity", benchmark=settings, server={"protocol": protocol}
    ).benchmark
    assert row["throughput"] <= 2 / 0.01
    assert (row["compute_ms"] >= 10, row["mean_batch_size"]) == (True, 2)
    # Little's law: what is in flight is the rate times the latency.
    assert row["throughput"] / 2 * row["latency_ms"]["mean"] / 1000 == pytest.approx(4, rel=0.3)


@pytest.mark.slow
def test_requests_larger_than_the_flow_control_window(root):
    deploy.identity_model(root)
    settings = {"clients": 3, "request_types": "async", "length": 1_500_000, "window": 0.02}
    [row] = tritonproof.bench("identity", benchmark=settings | {"max_windows": 3}).benchmark
    assert row["requests"] > 0 == row["errors"]


@pytest.mark.slow
def test_stall_shows_in_the_open_loop_p99_and_misses_the_gate(root, cli):
    stalling = """
    def answer(self, feed):
        self.state["seen"] = self.state.get("seen", 0) + 1
        time.sleep(self.state["seen"] == 100)
        return {"y": feed["x"]}
    """
    deploy.identity_model(root, stalling)
    result = cli("bench", "identity", "--rate", 100, "--window", 0.5, "--max-p99", 500, "--json")
    [row] = json.loads(result.out)["benchmark"]
    assert row["latency_ms"]["p99"] > 800
    # On a busy machine the level may never settle, and then neither need the gate.
    assert result.code in ((1,) if row["stable"] else (1, 4))


@pytest.mark.slow
def test_search_stays_under_what_the_model_can_do(root):
    deploy.identity_model(root, sleeping(0.005), dynamic_batching=None)
    settings = {"clients": 2, "request_types": "sync", "window": 0.1, "max_windows": 3}
    report = tritonproof.bench("identity", benchmark=settings | {"latency_bound": 400})
    rate = next(check["rate"] for check in report.checks if check["name"] == "highest-rate")
    [found] = [row for row in report.benchmark if row["rate"] == rate]
    assert (rate <= 1.1 / 0.005, found["latency_ms"]["p99"] <= 400) == (True, True)


@pytest.mark.slow
def test_model_that_is_wrong_only_under_sustained_load_fails(workshop, root, cli):
    tiring = """
    def answer_all(self, feeds):
        self.state["seen"] = self.state.get("seen", 0) + len(feeds)
        wrong = self.state["seen"] > 200 and len(feeds) > 1
        return [{n: a + 0.1 * wrong for n, a in self.infer(feed).items()} for feed in feeds]
    """
    deploy.python_model(root, workshop.graph(), tiring)
    command = ["bench", "qa", "--reference", workshop.model(), "--length", 32, *QUICK, "--json"]
    alone, crowded = (cli(*command, "--request-type", "async", "--clients", n) for n in (1, 8))
    assert (alone.code, json.loads(alone.out)["verdict"], crowded.code) == (0, "pass", 1)
    failed = [c["name"] for c in json.loads(crowded.out)["checks"] if c["status"] == "fail"]
    assert failed == ["under-load"]


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [
        ("raise ValueError('100% broken')", 1, "100% broken"),
        ("os.kill(os.getppid(), 9)", 3, "signal 9"),
    ],
)
def test_errors_under_load_are_never_a_success(root, cli, body, code, message):
    deploy.identity_model(root, f"def answer(self, feed):\n    {body}")
    result = cli("bench", "identity", "--clients", 1, "--request-type", "sync", *QUICK)
    assert (result.code, message in result.out + result.err) == (code, True)


def test_run_in_which_every_request_is_shed_fails(root):
    queue = {"max_queue_delay_microseconds": 50_000}
    queue["default_queue_policy"] = {"default_timeout_microseconds": 1}
    deploy.identity_model(root, dynamic_batching=queue)
    settings = {"clients": 1, "request_types": "sync", "window": 0.05}
    report = tritonproof.bench("identity", benchmark=settings)
    assert (report.exit_code, "shed every request" in report.summary) == (1, True)
    assert "identity" in report.server["log"]


@pytest.mark.slow
def test_busy_client_gets_more_processes(root, monkeypatch):
    monkeypatch.setattr(level, "CLIENT_SATURATED", 0)
    monkeypatch.setattr(level, "usable_cores", lambda: 2)
    deploy.identity_model(root)
    report = tritonproof.bench(
        "identity", benchmark={"clients": 4, "request_types": "sync", "window": 0.05}
    )
    assert report.benchmark[0]["processes"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "is_bound"), [(0, True), (0.05, False)])
def test_every_report_says_whether_the_client_was_the_bottleneck(root, cli, seconds, is_bound):
    deploy.identity_model(root, *([sleeping(seconds)] if seconds else []), dynamic_batching=None)
    load = ["--clients", 1, "--request-type", "sync", *QUICK]
    result = cli("bench", "identity", *load, "--report-dir", "out")
    [row] = json.loads(Path("out/report.json").read_text())["benchmark"]
    assert row["client_bound"] is is_bound, row
    [record] = csv.DictReader(Path("out/benchmark.csv").read_text().splitlines())
    assert record["Client Bound"] == str(is_bound)
    for text in (result.out, Path("out/report.html").read_text()):
        assert ("client is the bottleneck" in text) is is_bound


@pytest.mark.slow
def test_gates_and_baseline_from_the_command_line(root, cli):
    command = ["bench", "identity", "--request-type", "sync", "--window", 0.03, "--clients"]
    deploy.identity_model(root)
    assert cli(*command, 1, "--min-throughput", 0.01, "--report-dir", "before").code == 0
    deploy.identity_model(root, sleeping(0.05))
    result = cli(*command, 1, "--baseline", "before/report.json", "--min-throughput", 21)
    assert (result.code, "slower than the baseline" in result.out) == (1, True)
    assert "least allowed 21" in result.out
    assert "other loads" in cli(*command, 2, "--baseline", "before").err
    assert (
        "its own baseline" in cli(*command, 1, "--baseline", "before", "--report-dir", "before").err
    )
    assert "at most 8 rows" in cli(*command, 1, "--batch-size", 9).err


@pytest.mark.parametrize(("slowing", "agrees"), [(1.0, True), (1.002, False)])
def test_windows_agree_only_at_a_steady_pace(slowing, agrees):
    windows, now, gap = Windows(1, payloads=1, in_flight=1), 0, 0.01
    while len(windows.closed) < 3:
        gap *= slowing
        windows.add(now := now + gap, gap)
    assert (windows.disagreement(open_loop=False) <= 0.1) == agrees
