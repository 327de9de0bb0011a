import json
import shutil
from pathlib import Path

import psutil
import pytest

import tritonproof
from tests.support.faults import FAULTS
from tests.support.stock import stock_triton
from tritonproof.files import cache_folder

EXAMPLE = Path(__file__).parents[2] / "examples/pytest-project"
CACHE = str(cache_folder("runtimes").parent)
NO_PYTEST_BENCHMARK = ("-p", "no:benchmark")
RELEASE = "def test_release(served_model):\n    served_model.validate().assert_passed()"

# Leaves a trace of each export and each server, from whichever process.
WITNESS = """
import pathlib, pytest
from tritonproof.exporters.onnx import OnnxExporter
from tritonproof.serving import shared

def witnessed(name, real):
    def call(*arguments, **options):
        result = real(*arguments, **options)
        with pathlib.Path(__file__).with_name("witness").open("a") as file:
            print(name, getattr(result, "__len__", None) and result[0].log.folder.name, file=file)
        return result
    return call

OnnxExporter.write = witnessed("export", OnnxExporter.write)
shared.start_process = witnessed("server", shared.start_process)
"""


def witnessed(pytester):
    events = [line.split() for line in (pytester.path / "witness").read_text().splitlines()]
    commands = " ".join(" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"]))
    assert not [name for kind, name in events if kind == "server" and name in commands]
    return [kind for kind, _ in events]


@pytest.fixture
def project(pytester, monkeypatch):
    # pytester moves the home folder, and with it the runtime.
    monkeypatch.setenv("TRITONPROOF_CACHE", CACHE)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    return pytester


@pytest.fixture
def with_qa(project, workshop):
    shutil.copytree(workshop.repository(), project.path / "model_repository")
    benchmark = {"clients": 1, "request_types": "sync", "window": 0.05}
    project.makefile(
        ".yaml",
        qa=json.dumps({"name": "qa", "model": str(workshop.model()), "benchmark": benchmark}),
    )
    return project


def run(pytester, *arguments):
    return pytester.runpytest_subprocess("-rs", *arguments, timeout=300)


def assert_benchmarked_only(result, name):
    result.stdout.fnmatch_lines(
        [
            "*Triton performance (benchmark-only*",
            f"UNCHECKED  {name} v1*",
            "*samples/s*",
            "*1 sync*",
        ]
    )
    assert "PASS " not in result.stdout.str()
    assert "nothing is compared with a reference" in result.stdout.str()


@pytest.mark.slow
def test_example_project_exports_once_and_shares_one_server(project):
    shutil.copytree(
        EXAMPLE, project.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model_repo*")
    )
    project.makeconftest(WITNESS)
    run(project, "-n", "2").assert_outcomes(passed=3)
    assert witnessed(project) == ["export", "server"]
    run(project).assert_outcomes(passed=3)
    for flags in ((), NO_PYTEST_BENCHMARK):
        result = run(project, "--benchmark-only", *flags)
        result.assert_outcomes(passed=3, skipped=1)
        assert_benchmarked_only(result, "tiny-bert")
    assert witnessed(project) == ["export", *["server"] * 4]


@pytest.mark.slow
def test_crashed_worker_leaves_the_server_to_the_rest_and_then_it_stops(with_qa):
    with_qa.makeconftest(WITNESS)
    with_qa.makepyfile(
        """
        import os, pytest

        def test_crash(triton_server):
            os._exit(1)

        @pytest.mark.parametrize("number", range(3))
        def test_ready(triton_client, number):
            assert triton_client.is_model_ready("qa")
        """
    )
    with_qa.makefile(".yaml", made="name: qa")
    run(with_qa, "-n", "2", "--triton-spec=made.yaml").assert_outcomes(passed=3, failed=1)
    assert witnessed(with_qa) == ["server"]


@pytest.mark.slow
def test_benchmark_only_under_xdist_with_pytest_benchmark(with_qa):
    with_qa.makepyfile(RELEASE + "\ndef test_reference(reference_model):\n    assert False")
    result = run(with_qa, "-n", "2", "--benchmark-only", "--triton-spec=qa.yaml", "-k", "test_re")
    result.assert_outcomes(passed=1, skipped=2)
    assert_benchmarked_only(result, "qa")


@pytest.mark.slow
def test_failure_shows_the_diagnosis_and_the_log_but_not_our_stack(project, workshop):
    FAULTS["outputs_swapped"].plant(workshop, project.path / "model_repository")
    project.makefile(".yaml", qa=f"name: qa\nreference: {workshop.model()}")
    project.makepyfile(RELEASE)
    result = run(
        project, "--triton-spec=qa.yaml", "--triton-checks", "-k", "release or lengths or load"
    )
    result.assert_outcomes(failed=2, passed=1)
    result.stdout.fnmatch_lines(["*Stage: export*", "*are swapped*", "*End of Triton's log*"])
    assert "src/tritonproof" not in result.stdout.str().partition("short test summary")[0]


@pytest.mark.slow
def test_spec_alone_gives_one_item_for_each_check_on_an_existing_server(with_qa):
    with stock_triton(with_qa.path / "model_repository") as server:
        result = run(with_qa, "--triton-spec=qa.yaml", f"--triton-url={server.url}", "-v")
    result.assert_outcomes(passed=17, skipped=10)
    result.stdout.fnmatch_lines(["triton::qa::padding PASSED*", "triton::qa::verdict PASSED*"])


@pytest.mark.slow
def test_session_never_changes_what_the_repository_serves(with_qa, workshop, cli):
    spec = {"name": "qa", "model": str(workshop.model()), "triton_config": {"max_batch_size": 2}}
    with_qa.makefile(".yaml", qa=json.dumps(spec))
    with_qa.makepyfile(
        "def test_new(served_model):\n    assert served_model.validate().version == 2"
    )
    run(with_qa, "--triton-spec=qa.yaml").assert_outcomes(passed=1)
    assert "* 1" in cli("repo", "list").out
    tritonproof.export(workshop.model(), name="qa", triton_config={"max_batch_size": 3})
    assert "now serves version 1" in cli("repo", "rollback", "qa").out


@pytest.mark.slow
def test_layouts_share_a_golden_file_that_only_a_flag_updates(with_qa):
    spec = with_qa.path / "qa.yaml"
    spec.write_text(
        json.dumps(json.loads(spec.read_text()) | {"golden": "g.json", "layouts": [1, 2]})
    )
    with_qa.makepyfile(RELEASE)
    run(with_qa, "--triton-spec=qa.yaml", "--triton-model=qa").assert_outcomes(failed=1)
    run(with_qa, "--triton-spec=qa.yaml", "--triton-update-golden").assert_outcomes(passed=2)
    assert json.loads((with_qa.path / "g.json").read_text())["format_version"] == 3


@pytest.mark.slow
def test_each_listed_precision_gets_a_test_and_a_failure_shows_no_empty_traces(with_qa):
    spec = with_qa.path / "qa.yaml"
    spec.write_text(json.dumps(json.loads(spec.read_text()) | {"precision": ["fp32", "fp16"]}))
    with_qa.makepyfile("def test_it(served_model): assert served_model.name == 'qa'")
    result = run(with_qa, "--triton-spec=qa.yaml", "-v")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*test_it?qa-fp16? FAILED*"])
    assert "torch.__trace" not in result.stdout.str()


@pytest.mark.slow
def test_marker_and_every_fixture(with_qa):
    with_qa.makepyfile(
        """
        import numpy as np, pytest, torch

        @pytest.mark.triton("qa.yaml")
        def test_own_comparison(served_model, reference_model, model_repository, triton_server):
            names = ("input_ids", "attention_mask", "token_type_ids")
            row = {name: np.array([[1, 1, 1]]) for name in names}
            expected = reference_model(**{name: torch.tensor(a) for name, a in row.items()})
            served = served_model.infer(row)
            assert np.allclose(served["end_logits"], expected.end_logits.detach(), atol=1e-4)
            assert (model_repository / "qa/config.pbtxt").exists()
            assert "successfully loaded 'qa'" in triton_server.log()

        def test_without_a_model(served_model):
            pass
        """
    )
    result = run(with_qa)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["This test needs a model*"])


@pytest.mark.parametrize(
    ("flags", "collected"),
    [
        ([], ["a", "b", "c"]),
        (["--triton-tag=ci"], ["a", "c"]),
        (["--triton-model=b"], ["b"]),
        (["--triton-model=bb"], "no model 'bb'. Did you mean 'b'?"),
        (["--triton-spec=bad.yaml"], "bad.yaml:3: unknown key 'tag'. Did you mean 'tags'?"),
    ],
)
def test_suite_selection(project, flags, collected):
    project.makeini("[pytest]\ntriton_specs = suite.yaml")
    project.makefile(
        ".yaml",
        suite="defaults: {tags: ci}\nmodels:\n- model: x/a\n- {model: x/b, tags: []}\n- c.yaml",
        c="model: x/c",
        bad="models:\n- model: x/a\n  tag: ci",
    )
    project.makepyfile(RELEASE)
    result = run(project, "--collect-only", "-q", *flags)
    if isinstance(collected, str):
        assert (result.ret, collected in result.stderr.str()) == (4, True)
    else:
        assert [line[-2] for line in result.outlines if "::test_release" in line] == collected


@pytest.mark.parametrize(("value", "benchmarks"), [("true", 1), ("false", 0)])
def test_graphcores_spellings_are_opt_in_and_false_means_false(project, value, benchmarks):
    project.makefile(".yaml", qa="model: x/qa")
    project.makepyfile(RELEASE)
    flags = ["--triton-spec=qa.yaml", "--collect-only", "-q", f"--benchmark_only={value}"]
    flags += ["--model-repository=elsewhere", "--grpc-port=2000"]
    assert run(project, *flags).ret == pytest.ExitCode.USAGE_ERROR
    result = run(project, "-p", "tritonproof.pytest_plugin.graphcore", *flags)
    assert (result.ret, result.stdout.str().count("triton::qa::benchmark")) == (0, benchmarks)


def test_unrelated_suite_is_untouched_and_imports_nothing_heavy(project):
    project.makeconftest(
        """
        import pytest

        def pytest_addoption(parser):
            parser.addoption("--benchmark-only", action="store_true")
            parser.addoption("--grpc-port")

        @pytest.fixture
        def served_model():
            return "their own"
        """
    )
    project.makepyfile(
        """
        import sys

        def test_light(served_model):
            assert served_model == "their own"
            assert "tritonproof.pytest_plugin.plugin" in sys.modules
            assert not {"torch", "numpy", "grpc", "pydantic"} & set(sys.modules)
        """
    )
    run(project, "--benchmark-only", *NO_PYTEST_BENCHMARK).assert_outcomes(passed=1)
