"""`validate --all`, against a base and with no reference."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

import tritonproof
from tests.support import deployments as deploy
from tritonproof.buckets.client import Bucket
from tritonproof.core.deployment import TensorConnection
from tritonproof.model_repository.changes import breaking_changes
from tritonproof.reports import gate
from tritonproof.reports.gate import ModelRow
from tritonproof.serving.managed import ManagedServer
from tritonproof.spec.resolution import standard_of
from tritonproof.tensors import Signature, TensorInfo
from tritonproof.validation.consistency.answers import LoneAnswers
from tritonproof.validation.consistency.checks import Consistency
from tritonproof.workflows.gate.listing import Job, listing

slow = pytest.mark.slow
X, Y = (deploy.entries([name], "FP32", [8]) for name in "xy")
TEXT = deploy.entries(["text"], "STRING", [1])
NOISE = np.random.default_rng(0)
REPORTS = Path("tritonproof-reports")
# As dynamic quantisation does, it takes one scale for all that it is given.
INT8 = "np.round(x / (s := abs(x).max() / 127)) * s"


def script(root, name, body="np.tanh(x)", method="answer", **config):
    text = f"def answer(self, feed):\n    x = feed['x']\n    return {{'y': {body}}}"
    text = text if method == "answer" else f"def answer_all(self, feeds):\n    return {body}"
    deploy.python_model(root, None, text, name=name, **{"input": X, "output": Y} | config)


def tokenizer(root, read="bytes(t)"):
    body = f"np.float32([np.resize(list({read}), 8) / 99 for t in feed['text'].ravel()])"
    text = f"def answer(self, feed):\n    return {{'x': {body}}}"
    deploy.python_model(root, None, text, name="tokenizer", input=TEXT, output=X)


def ensemble(root, network_version=-1):
    tokenizer(root)
    script(root, "network")
    steps = [
        deploy.step("tokenizer", ["text"], ["x"]),
        deploy.step("network", ["x"], ["y"], network_version),
    ]
    config = {"platform": "ensemble", "max_batch_size": 8, "input": TEXT, "output": Y}
    deploy.write_config(root / "pipeline", config | {"ensemble_scheduling": {"step": steps}})


def verdicts(report):
    return {model["name"]: model["verdict"] for model in report.models}


@pytest.fixture
def starts(monkeypatch):
    started = []
    start = ManagedServer.start
    monkeypatch.setattr(ManagedServer, "start", lambda *a: started.append(a[1]) or start(*a))
    return started


@slow
def test_change_of_a_step_runs_only_its_ensemble_and_names_the_step(root, starts):
    ensemble(root)
    for number in range(9):
        script(root, f"other{number}")
    shutil.copytree(root, "base")
    tokenizer(root, "bytes(t).upper()")
    report = tritonproof.validate(all=True, reference="base")
    changed = {name: each for name, each in verdicts(report).items() if each != "unchanged"}
    assert (changed, report.exit_code) == ({"pipeline": "fail", "tokenizer": "covered"}, 1)
    assert (len(report.models), len(starts)) == (12, 2)
    summary = (REPORTS / "summary.md").read_text()
    assert "In the step 'tokenizer'" in summary
    assert "Changed: tokenizer/1/model.py" in summary
    assert 'href="./pipeline/report.html"' in (REPORTS / "index.html").read_text()
    assert (REPORTS / "pipeline/report.html").exists()
    cases = ElementTree.parse(REPORTS / "junit.xml").findall(".//testcase")
    assert [case.get("name") for case in cases if case.find("failure") is not None] == ["pipeline"]


def test_gate_with_no_change_imports_no_torch_and_lists_what_was_removed(root):
    ensemble(root)
    shutil.copytree(root, "base")
    script(Path("base"), "retired")
    (root / "README.md").write_text("No server reads this.")
    words = ["-X", "importtime", "-m", "tritonproof", "validate", "--all", "--reference", "base"]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("PASS")
    assert "1 removed, 3 unchanged" in done.stdout
    assert not {"torch", "transformers", "onnxruntime"} & set(done.stderr.split())


@slow
def test_with_no_reference_faults_fail_and_honest_models_are_inconclusive(root, starts):
    script(root, "honest")
    script(root, "int8", f"np.tanh({INT8})")
    script(root, "first_row", "np.tanh(x[:1])")
    script(root, "two_rows", "np.tanh(x.reshape(1, 8))")
    crossed = "[{'y': np.resize(g['x'], f['x'].shape)} for f, g in zip(feeds, feeds[::-1])]"
    waiting = {"max_queue_delay_microseconds": 2000}
    script(root, "crossing", crossed, "answer_all", dynamic_batching=waiting)
    script(root, "nans", "x * np.nan")
    script(root, "dying", "__import__('os')._exit(1)")
    script(root, "unloadable", "syntax error")
    script(root, "absent", backend="tensorrt")
    script(root, "draft", "1 / 0")
    Path("suite.yaml").write_text("excused: {draft: Not released yet}")
    report = tritonproof.validate(all=True, spec="suite.yaml")
    found = verdicts(report)
    assert found.pop("dying") in ("fail", "error")
    assert found == {
        **dict.fromkeys(("first_row", "two_rows", "crossing", "nans", "unloadable"), "fail"),
        **dict.fromkeys(("honest", "int8"), "inconclusive"),
        "absent": "error",
        "draft": "excused",
    }, str(report)
    assert len(starts) <= 2
    checks = json.loads((REPORTS / "honest/report.json").read_text())["checks"]
    assert {each["name"] for each in checks if each["status"] != "pass"} == {"reference"}
    case = REPORTS / "first_row/case-1.npz"
    assert tritonproof.replay(case).verdict == "fail"
    script(root, "first_row")
    assert tritonproof.replay(case).verdict == "pass"


def test_base_in_a_bucket_is_compared_without_running_anything(root, bucket):
    ensemble(root)
    (root / "pipeline/1/.gitkeep").touch()
    for path in (path for path in root.rglob("*") if path.is_file()):
        Bucket(bucket).write(path.relative_to(root).as_posix(), path.read_bytes())
    report = tritonproof.validate(all=True, reference=str(bucket))
    assert set(verdicts(report).values()) == {"unchanged"}


@pytest.mark.parametrize(
    ("file", "changed"),
    [
        ("network/1/words.json", "network/1/words.json"),
        ("common/helpers.py", "common/helpers.py"),
        ("pipeline/2/.gitkeep", "the versions of pipeline"),
    ],
)
def test_any_file_that_a_model_may_read_is_a_change(root, file, changed):
    ensemble(root)
    base = Path(shutil.copytree(root, "base")).absolute()
    (root / file).parent.mkdir(exist_ok=True)
    size = (root / file).stat().st_size if (root / file).exists() else 1
    (root / file).write_text("x" * size)
    jobs = [each for each in listing(root, base, (), {}) if isinstance(each, Job)]
    assert [(job.name, job.change) for job in jobs] == [("pipeline", changed)]


def jobs_against(root, base):
    return [
        each.name for each in listing(root, Path(base).absolute(), (), {}) if isinstance(each, Job)
    ]


def test_model_that_names_a_changed_folder_is_run(root):
    script(root, "owner")
    script(root, "reader", "x * float((HERE / '../../owner/1/scale.txt').read_text())")
    script(root, "stranger")
    shutil.copytree(root, "base")
    (root / "owner/1/scale.txt").write_text("7")
    assert jobs_against(root, "base") == ["owner", "reader"]


def test_step_is_covered_only_in_the_versions_that_its_ensemble_runs(root):
    ensemble(root, network_version=1)
    shutil.copytree(root, "base")
    shutil.copytree(root / "network/1", root / "network/2")
    assert jobs_against(root, "base") == ["network", "pipeline"]


@slow
def test_fault_in_an_older_served_version_fails_the_gate(root):
    script(root, "m", version_policy={"all": {}})
    shutil.copytree(root / "m/1", root / "m/2")
    shutil.copytree(root, "base")
    script(root, "m", "-x", version_policy={"all": {}})
    [row] = tritonproof.validate(all=True, reference="base").models
    assert (row["verdict"], row["summary"][:12]) == ("fail", "In version 1")


def test_only_changes_that_could_break_a_client_are_listed():
    old = {"max_batch_size": 8, "input": X, "output": Y}
    optional = [X[0] | {"name": "seed", "optional": True}]
    wider = {"max_batch_size": 16, "input": [X[0] | {"dims": [-1]}, *optional], "output": Y + X}
    assert breaking_changes(old, wider) == []
    assert breaking_changes(wider, old) == [
        "max_batch_size was 16, and is 8",
        "the input 'seed' is gone",
        "the input 'x' had the dims [-1], and has [8]",
        "the output 'x' is gone",
    ]


@pytest.mark.parametrize(
    ("codes", "expected"), [((4, 2, 3, 1), 1), ((4, 2, 3), 3), ((0, 4, 2), 2), ((0, 4), 4)]
)
def test_exit_code_is_that_of_the_worst_model(codes, expected):
    rows = [ModelRow(str(code), "error", "", code) for code in codes]
    assert gate.report_of("r", rows, REPORTS).exit_code == expected


def test_servers_text_stays_text_in_markdown():
    from markdown_it import MarkdownIt

    words = "<img src=x> [a](http://b) \\| ``c`` *d* @team\n# e"
    gate.write(gate.report_of("r", [ModelRow("a_b_c", "fail", words, 1)], REPORTS), REPORTS)
    page = MarkdownIt().enable("table").render((REPORTS / "summary.md").read_text())
    assert page.count("<td>") == 4
    assert not any(tag in page for tag in ("<img", "<a ", "<em>", "<h1>"))
    assert "*d* @team # e</code>" in page


@pytest.mark.parametrize(
    ("suite", "options", "words"),
    [
        ("excused: {netwrok: Old}", {}, "Did you mean 'network'"),
        ("excused: {network: ''}", {}, "excused"),
        ("defaults: {seed: 1}", {"reference": "model_repository"}, "the repository itself"),
        ("defaults: {seed: 1}", {"reference": "org/model"}, "the repository as it was"),
        ("defaults: {seed: 1}", {"reference": "."}, "has folders, and no model"),
        ("seed: 1", {}, "is no suite"),
    ],
)
def test_bad_settings_are_refused_and_leave_no_earlier_table(root, suite, options, words):
    ensemble(root)
    REPORTS.mkdir()
    (REPORTS / "summary.md").write_text("PASS")
    Path("suite.yaml").write_text(suite)
    with pytest.raises(tritonproof.InputError, match=words):
        tritonproof.validate(all=True, spec="suite.yaml", **options)
    assert not (REPORTS / "summary.md").exists()


def test_init_writes_a_suite_that_the_gate_reads(root, cli):
    ensemble(root)
    script(root, "single", "'from_pretrained(\"org/model\")'")
    assert cli("init", "--all").code == 0
    text = Path("suite.yaml").read_text()
    assert yaml.safe_load(text)["models"] == [{"name": "pipeline"}, {"name": "single"}]
    assert '# reference: "org/model"' in text
    shutil.copytree(root, "base")
    assert cli("validate", "--all", "--spec", "suite.yaml", "--reference", "base").code == 0


class InProcess(TensorConnection):
    name = "m"
    signature = Signature((TensorInfo("x", "FP32", (8,)),), (TensorInfo("y", "FP32", (8,)),), 0)

    def __init__(self, answer):
        self._answer = answer

    def run(self, inputs):
        return {"y": self._answer(inputs["x"])}


@pytest.mark.parametrize(
    ("check", "answer", "over_other_protocol"),
    [
        ("repeats", lambda x: NOISE.normal(size=8).astype(np.float32), np.tanh),
        ("protocols", np.tanh, np.negative),
        ("declarations", lambda x: np.tanh(x).astype(float), np.tanh),
    ],
)
def test_each_check_with_no_reference_can_fail(check, answer, over_other_protocol):
    rows = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)
    requests = [{"x": row} for row in rows]
    checks = Consistency(InProcess(answer), requests, True, standard_of(tritonproof.Spec()))
    results = checks.results(InProcess(over_other_protocol))
    assert [each.name for each in results if each.status == "fail"] == [check]


def test_near_ties_may_flip_a_few_labels_and_a_fault_flips_more():
    answers = [{"label": np.array([[number % 2]])} for number in range(16)]
    lone = LoneAnswers(answers, is_exact=False)

    def with_flips(count):
        return [(n, {"label": abs(a["label"] - (n < count))}) for n, a in enumerate(answers)]

    assert lone.mismatch(with_flips(2)) is None
    assert "in 8 of 16 rows" in lone.mismatch(with_flips(8)).problem


@slow
def test_pytest_reports_an_unlisted_model_and_one_error_for_an_absent_backend(pytester):
    root = pytester.path / "models"
    script(root, "listed")
    script(root, "absent", backend="tensorrt")
    script(root, "unlisted")
    script(root, "draft")
    pytester.makepyfile(ref="import numpy\ndef build():\n    return lambda x: numpy.tanh(x)")
    suite = {"defaults": {"repository": "models", "reference": "ref.py:build"}}
    suite |= {"models": [{"name": "listed"}, {"name": "absent"}], "excused": {"draft": "Later"}}
    pytester.makefile(".yaml", suite=json.dumps(suite))
    result = pytester.runpytest("--triton-spec", "suite.yaml", "-v")
    outcomes = result.parseoutcomes()
    assert (outcomes["errors"], outcomes["failed"]) == (1, 1)
    result.stdout.fnmatch_lines(["triton::listed::verdict PASSED*", "*unlisted::covered FAILED*"])
    assert "rouge" not in result.stdout.str()
