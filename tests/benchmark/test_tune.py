"""`tune` on a real Triton: what it finds, what it rejects, and what it leaves alone."""

import json
from pathlib import Path

import pytest
import yaml

import tritonproof
from tritonproof import InputError
from tritonproof.benchmark import totals
from tritonproof.benchmark.tuning.search import Search
from tritonproof.benchmark.tuning.space import CandidateConfig, Space, TunableModel
from tritonproof.model_repository import config as configs
from tritonproof.reports.tuning import describe_changes

# Each call of `execute` takes the same time however many requests it has, so merging pays.
SCRIPT = """
import time
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.01)
        rows = [request.inputs()[0].as_numpy() for request in requests]
        rows = rows[::STEP]
        return [triton.InferenceResponse([triton.Tensor("y", 2 * each)]) for each in rows]
"""
TENSOR = {"data_type": "TYPE_FP32", "dims": [4]}
QUICK = {"latency_bound": 400, "benchmark": {"clients": 8, "window": 0.05}}


def write_model(root, crosses_replies=False):
    (root / "m/1").mkdir(parents=True)
    (root / "m/1/model.py").write_text(SCRIPT.replace("STEP", "-1" if crosses_replies else "1"))
    config = {"backend": "python", "max_batch_size": 8, "instance_group": [{"kind": "KIND_CPU"}]}
    config |= {"input": [{"name": "x"} | TENSOR], "output": [{"name": "y"} | TENSOR]}
    (root / "m/config.pbtxt").write_text(f"# Written by the team.\n{configs.render(config)}")


@pytest.fixture
def only_merging(monkeypatch):
    """Each further candidate would take seconds to load."""
    monkeypatch.setattr(Space, "settings", lambda space: [(next(iter(space.steps)), "merging")])


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not path.name.startswith(".")}


@pytest.mark.slow
def test_someone_elses_model_gets_merging_and_keeps_its_old_config(root, cli, only_merging):
    write_model(root)
    flags = ("--latency-bound", 400, "--clients", 8, "--window", 0.05, "--report-dir", "out")
    finished = cli("tune", "m", *flags, "--publish")
    report = json.loads(Path("out/report.json").read_text())
    best = report["best"]
    assert (finished.code, best["verdict"], best["gain"]["faster"]) == (0, "pass", "served")
    assert best in report["candidates"]
    assert "dynamic_batching" in best["triton_config"]
    assert "For the spec:" in finished.out
    assert "latency against its throughput" in Path("out/report.html").read_text()
    assert "dynamic_batching" in configs.read(root / "m")
    assert "Written by the team" in (root / "m/config.pbtxt.edited-1").read_text()


@pytest.mark.slow
def test_fastest_candidate_is_rejected_if_it_is_wrong_only_when_merged(root, only_merging):
    write_model(root, crosses_replies=True)
    before = contents(root)
    report = tritonproof.tune("m", reference=lambda x: 2 * x, **QUICK)
    [rejected] = [each for each in report.candidates if each["verdict"] == "fail"]
    assert rejected["diagnosis"]["trigger"] == "Only when requests are merged."
    assert rejected["throughput"] > report.best["throughput"]
    assert "Only when requests are merged." in str(report)
    assert (report.verdict, "dynamic_batching" in report.best["triton_config"]) == ("pass", False)
    assert contents(root) == before


@pytest.mark.slow
def test_tuned_pipeline_is_published_as_a_version_that_its_pasted_config_repeats(
    workshop, bucket, cli, only_merging
):
    slow = {"dynamic_batching": {"max_queue_delay_microseconds": 30_000}}
    options = {"name": "m", "stages": "1,0", "repository": bucket}
    model = workshop.tiny("sentiment")
    tritonproof.export(model, triton_config={"steps": {"stage1": slow}}, **options)
    report = tritonproof.tune(
        "m",
        publish=True,
        repository=bucket,
        latency_bound=400,
        benchmark={"clients": 1, "window": 0.05},
    )
    assert (report.verdict, report.published, report.version) == ("pass", True, 2), report
    assert [
        cli("repo", command, "--repository", bucket).code for command in ("verify", "lint")
    ] == [0, 0]
    pasted = yaml.safe_load(yaml.safe_dump(report.best["triton_config"]))
    again = tritonproof.export(model, triton_config=pasted, **options)
    assert (again.version, again.reused, again.verdict) == (2, True, "pass")


@pytest.mark.big
def test_merging_is_not_turned_on_where_rows_depend_on_their_batch(root, only_merging):
    write_model(root)
    script = root / "m/1/model.py"
    script.write_text(script.read_text().replace("2 * each", "each + each.mean(0) / 1000"))
    report = tritonproof.tune("m", reference=lambda x: x + x.mean(0) / 1000, **QUICK)
    assert (report.best["today"], "it starts to merge" in str(report)) == (True, True), str(report)


@pytest.mark.slow
def test_export_is_tuned_at_the_precision_of_its_manifest(deploy):
    deploy("sentiment", precision="int8")
    report = tritonproof.tune("m", margin=0.5, budget=0.01, **QUICK)
    assert (report.verdict, report.best["precision"]) == ("pass", "int8"), str(report)


def test_bound_that_no_config_keeps_fails(root):
    write_model(root)
    report = tritonproof.tune("m", latency_bound=2, budget=0.01, benchmark={"window": 0.05})
    assert (report.exit_code, report.best, "p99 is over" in report.summary) == (1, None, True)


@pytest.mark.slow
def test_figure_that_is_the_clients_is_marked_and_fails_no_config(root, monkeypatch):
    monkeypatch.setattr(totals, "CLIENT_SATURATED", 0)
    monkeypatch.setattr("tritonproof.benchmark.gates.CLIENT_SATURATED", 0)
    write_model(root)
    options = {"budget": 0.01, "benchmark": {"clients": 1, "window": 0.05}}
    kept = tritonproof.tune("m", latency_bound=400, reference=lambda x: 2 * x, **options)
    assert (kept.best["client_bound"], "client was the bottleneck" in kept.summary) == (True, True)
    assert "client is the bottleneck" in str(kept)
    assert tritonproof.tune("m", latency_bound=2, **options).exit_code == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--latency-bound"),
        ({"latency_bound": 5, "triton_config": {"max_batch_size": 2}}, "not what 'm' is served"),
        ({"latency_bound": 5, "url": "localhost:1"}, "its own copies"),
        ({"latency_bound": 5, "precisions": "int8", "reference": abs}, "needs a new export"),
    ],
)
def test_search_that_cannot_work_is_refused(root, options, message):
    write_model(root)
    with pytest.raises(InputError, match=message):
        tritonproof.tune("m", **options)


def variations(config, setting, threads=True):
    space = Space(
        {"": TunableModel(config, threads)}, ("fp32",), cores=4, bound_ms=100, most_rows=64
    )
    return [each.changes[""] for each in space.variations(CandidateConfig("fp32"), "", setting)]


def test_space_keeps_every_request_that_is_accepted_today():
    merging = {"max_batch_size": 16, "dynamic_batching": {}}
    assert variations(merging, "limit") == [{"max_batch_size": 32}, {"max_batch_size": 64}]
    for config in ({}, {"max_batch_size": 4, "sequence_batching": {}}):
        assert not [
            each for name in ("merging", "limit", "delay") for each in variations(config, name)
        ]


@pytest.mark.parametrize(
    ("today", "labels"),
    [
        ({}, ["delay 2 ms", "delay 10 ms"]),
        ({"dynamic_batching": {}}, ["delay 2 ms", "delay 10 ms"]),
        (
            {"dynamic_batching": {"max_queue_delay_microseconds": 500}},
            ["delay 0 ms", "delay 2 ms", "delay 10 ms"],
        ),
    ],
)
def test_no_delay_is_tried_only_where_there_is_one_to_remove(today, labels):
    steps = {"": TunableModel({"max_batch_size": 16} | today, True)}
    space = Space(steps, (None,), cores=4, bound_ms=100, most_rows=64)
    merging = space.current if today else space.variations(space.current, "", "merging")[0]
    tried = space.variations(merging, "", "delay")
    assert [describe_changes(None, each.changes) for each in tried] == labels


def test_instances_share_the_cores_and_stay_on_their_gpus():
    shares = [
        (each.get("instance_group", [{"count": 1}])[0]["count"], each["parameters"])
        for each in variations({"instance_group": [{"count": 1}]}, "instances")
    ]
    threads = [(count, int(own["intra_op_thread_count"]["string_value"])) for count, own in shares]
    assert threads == [(1, 1), (2, 2), (4, 1)]
    on_gpu = {"kind": "KIND_GPU", "gpus": [1], "count": 1}
    groups = [
        each["instance_group"] for each in variations({"instance_group": [on_gpu]}, "instances")
    ]
    assert groups == [[on_gpu | {"count": 2}], [on_gpu | {"count": 4}]]


@pytest.mark.slow
def test_another_precision_is_judged_as_check_judges_it(deploy, workshop, monkeypatch):
    """At int8 any two labels of a raw export may tie, and at fp32 hardly any."""

    def prefer_int8(search, is_allowed):
        candidate = CandidateConfig("int8")
        for each in (search.space.current, candidate):
            search._measure(each, None)
        return candidate if is_allowed(candidate) else None

    monkeypatch.setattr(Search, "winner", prefer_int8)
    deploy("sentiment", interface="raw")
    options = {"margin": 0.5, "data": "generated", "limit": 200}
    report = tritonproof.tune("m", precisions="int8", **options, **QUICK)
    assert (report.verdict, report.best["precision"]) == ("pass", "int8"), str(report)
    built = {"interface": "raw", "precision": "int8", "repository": "other"}
    checked = tritonproof.check(workshop.tiny("sentiment"), **built, **options)
    assert (report.tolerances, report.agreement) == (checked.tolerances, checked.agreement)
