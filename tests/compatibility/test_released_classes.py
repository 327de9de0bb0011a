"""The objects and extension classes that the docs of 0.1.0 show, used by those names alone.

The models come from the stored files: version 1 of `classifier` is right, and version 2 is wrong.
"""

import json
import logging
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers
import tritonclient.grpc as triton

import tritonproof
from tests.compatibility import release_plugins
from tests.compatibility.release_plugins import SEEN
from tests.compatibility.test_stored_files import RELEASE_ARCHIVE, statuses
from tests.compatibility.write_stored_files import unpack

HOME = Path.home()
RIGHT = {"model_version": 1, "data": "reviews.jsonl", "limits": {"max_length": 24}}
TEXTS = ["The bakery opens at six.", "It rained all day."]
NEEDS = {
    "needs-reference": "NeedsReference",
    "needs-tensors": "NeedsTensors",
    "needs-generation": "NeedsGeneration",
    "needs-manifest": "NeedsManifest",
    "needs-managed-server": "NeedsManagedServer",
    "needs-no-failure": "NeedsNoFailure",
}
REPORT_ATTRIBUTES = (
    *("name", "version", "precision", "seed", "verdict", "summary", "examples", "checks"),
    *("coverage", "replicas", "changes", "metrics", "agreement", "generation", "tolerances"),
    *("quality", "diagnosis", "differences", "observations", "benchmark", "speed", "candidates"),
    *("best", "limits", "notes", "server", "reference", "libraries", "published", "serving"),
    "report_dir",
)
FIXTURE_TESTS = """
import numpy, pytest, torch, tritonclient.grpc, tritonproof

pytestmark = pytest.mark.triton("../served.yaml", limit=1)

def test_model(served_model, reference_model):
    assert (served_model.name, served_model.spec.limit) == ("classifier", 1)
    assert isinstance(served_model.spec, tritonproof.Spec)
    ids = numpy.array([[1, 40, 50, 2]])
    arrays = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    expected = reference_model(**{name: torch.tensor(a) for name, a in arrays.items()}).logits
    served = served_model.infer(arrays)["logits"]
    assert served == pytest.approx(expected.detach().numpy(), abs=1e-5)
    assert served_model.validate(seed=3).seed == 3
    load = {"clients": 1, "request_types": "sync", "window": 0.05, "max_windows": 3}
    assert [level["errors"] for level in served_model.benchmark(**load).benchmark] == [0]

def test_server(served_model, triton_server, triton_client, model_repository):
    assert "127.0.0.1" in triton_server.url
    assert "classifier" in triton_server.log()
    assert isinstance(triton_client, tritonclient.grpc.InferenceServerClient)
    assert triton_client.is_model_ready("classifier")
    assert (model_repository / "classifier/config.pbtxt").exists()
"""


@pytest.fixture(autouse=True)
def _stored_files(tmp_path):
    unpack(RELEASE_ARCHIVE, tmp_path)
    write_examples(["POSITIVE", "NEGATIVE"], tmp_path / "reviews.jsonl")
    SEEN.clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Registers classes of release_plugins.py, as installing their package would."""
    (info := tmp_path / "site/release_plugins-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: release_plugins\nVersion: 1\n")
    monkeypatch.syspath_prepend(info.parent)

    def install(group, classes):
        lines = (f"{name} = {release_plugins.__name__}:{cls}" for name, cls in classes.items())
        (info / "entry_points.txt").write_text("\n".join([f"[tritonproof.{group}]", *lines]))

    return install


def write_examples(labels, path):
    rows = ({"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True))
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def torch_logits(**arrays):
    model = transformers.AutoModelForSequenceClassification.from_pretrained("weights")
    return release_plugins.logits_of(model, arrays)["logits"]


def tokenised(text):
    return transformers.AutoTokenizer.from_pretrained("weights")(text, return_tensors="np")


def unmet(report):
    return {name for name in NEEDS if statuses(report)[name] != "pass"}


def test_checks_get_their_context_and_the_report_has_its_attributes(install, caplog):
    install("checks", {"asks": "Asks", "compares": "Compares", "idle": "Idle", **NEEDS})
    with caplog.at_level(logging.INFO, "tritonproof"):
        report = tritonproof.validate("classifier", spec=tritonproof.Spec(seed=5), **RIGHT)
    assert [record for record in caplog.records if record.name.startswith("tritonproof")]

    [(spec, count, request, answer)] = SEEN["asked"]
    assert isinstance(spec, tritonproof.Spec)
    assert (spec.seed, spec.limits.max_length, count) == (5, 24, 2)
    # These two come from the manifest.
    assert (spec.task, spec.precision) == ("text-classification", "fp32")
    assert request["input_ids"].tolist() == tokenised(TEXTS[0])["input_ids"].tolist()
    assert answer["logits"] == pytest.approx(torch_logits(**request), abs=1e-5)
    [(name, status, detail, compared)] = SEEN["compared"]
    assert (name, status, "once more" in detail, compared > 0) == ("compares", "pass", True, True)
    assert unmet(report) == {"needs-generation"}
    assert statuses(report)["needs-generation"] == "skipped"
    assert (statuses(report)["asks"], statuses(report)["idle"]) == ("pass", "inconclusive")

    assert isinstance(report, tritonproof.Report)
    assert (report.verdict, report.exit_code) == ("inconclusive", 4)
    with pytest.raises(AssertionError):
        report.assert_passed()
    stored = report.to_dict()
    assert stored["schema_version"] == 1
    assert {key: getattr(report, key) for key in REPORT_ATTRIBUTES} == {
        key: stored[key] for key in REPORT_ATTRIBUTES
    }


@pytest.mark.slow
def test_checks_fail_on_a_wrong_model_or_an_error_and_skip_what_a_server_cannot_give(install):
    install("checks", {"compares": "Compares", "unknown-ids": "SendsUnknownIds", **NEEDS})
    with tritonproof.serve("classifier") as running:
        assert list(running.models) == ["classifier"]
        with triton.InferenceServerClient(running.grpc_address) as client:
            assert client.is_model_ready("classifier")
        with urllib.request.urlopen(f"http://{running.http_address}/v2/health/live") as reply:
            assert reply.status == 200
        options = {"reference": "./weights", "limits": RIGHT["limits"], "limit": 2}
        report = tritonproof.validate("classifier", url=running.grpc_address, **options)
    assert (statuses(report)["compares"], statuses(report)["unknown-ids"]) == ("fail", "fail")
    assert unmet(report) == set(NEEDS) - {"needs-reference", "needs-tensors"}


@pytest.mark.slow
def test_checks_run_on_a_generating_model(install):
    install("checks", {"asks": "Asks", "compares": "Compares", **NEEDS})
    report = tritonproof.validate("generator", limit=2)
    assert report.verdict == "pass", str(report)
    assert (statuses(report)["asks"], statuses(report)["compares"]) == ("pass", "pass")
    assert unmet(report) == {"needs-tensors"}


@pytest.mark.slow
def test_reference_with_only_run_tells_the_versions_apart(install, root):
    install("references", {"plain": "Plain"})
    report = tritonproof.validate("classifier", reference_runtime="plain", **RIGHT)
    assert (report.verdict, report.reference["runtime"]) == ("pass", "plain"), str(report)
    spec, files = SEEN["attributes"][0]
    assert (spec.reference_runtime, files.resolve()) == ("plain", root / "classifier/1")
    wrong = RIGHT | {"model_version": 2, "reference": "./weights"}
    assert tritonproof.validate("classifier", reference_runtime="plain", **wrong).verdict == "fail"


@pytest.mark.slow
def test_reference_is_run_at_other_precisions_released_and_cached(install, root):
    install("references", {"full": "Full"})
    report = tritonproof.validate("classifier", reference_runtime="full", **RIGHT)
    assert report.verdict == "pass", str(report)
    [(spec, files)] = SEEN["arguments"]
    assert isinstance(spec, tritonproof.Spec)
    assert files.resolve() == root / "classifier/1"
    assert {precision for precision, _ in SEEN["runs"]} == {"fp32", "fp64"}
    assert report.tolerances["logits"]["reference_rounding"] > 0
    assert SEEN["kept"][-1] is None
    assert set(SEEN["kept"]) <= {"fp32", None}

    uncached = len(SEEN.pop("runs"))
    tritonproof.validate("classifier", reference_runtime="full", **RIGHT).assert_passed()
    assert len(SEEN["runs"]) < uncached / 2


@pytest.mark.slow
def test_task_predicts_and_measures(install):
    install("tasks", {"rating": "Rating"})
    write_examples([1, 0], "ratings.jsonl")
    options = RIGHT | {"data": "ratings.jsonl", "limits": {}}
    report = tritonproof.validate("classifier", task="rating", **options)
    assert report.verdict == "pass", str(report)
    first, second = (torch.tensor(torch_logits(**tokenised(t))).softmax(1)[0, 1] for t in TEXTS)
    expected = 100 * float(first + 1 - second) / 2
    assert report.metrics["served"]["closeness"] == pytest.approx(expected, abs=0.5)


@pytest.mark.slow
def test_task_is_implied_by_its_suffix_and_gets_a_value_for_each_token(install, root):
    install("tasks", {"token-count": "TokenCount"})
    config = transformers.AutoConfig.from_pretrained("weights", num_hidden_layers=1)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained("counter")
    config.architectures = ["BertForCounting"]
    config.save_pretrained("counter")
    transformers.AutoTokenizer.from_pretrained("weights").save_pretrained("counter")
    write_examples([tokenised(text)["input_ids"].size for text in TEXTS], "counts.jsonl")

    spec = tritonproof.Spec(model="./counter", name="counter", data="counts.jsonl")
    made = tritonproof.export(spec)
    assert (made.name, made.version, made.reused) == ("counter", 1, False)
    assert (made.path.resolve(), made.verdict) == (root / "counter/1", "unvalidated")
    report = tritonproof.check(spec)
    assert (report.verdict, report.metrics["served"]) == ("pass", {"counted": 100}), str(report)


def test_bad_input_and_a_broken_server_raise_their_errors():
    with pytest.raises(tritonproof.InputError):
        tritonproof.validate("classifier", precison="fp16")
    Path("triton").write_text("#!/bin/sh\nexit 1\n")
    Path("triton").chmod(0o755)
    with pytest.raises(tritonproof.EnvironmentProblem):
        tritonproof.validate("classifier", server={"binary": "./triton"}, **RIGHT)


@pytest.mark.slow
def test_fixtures_have_their_members(pytester, tmp_path, root, cli, monkeypatch):
    # Pytester gives the session another home, and so another cache folder.
    monkeypatch.setenv("HOME", str(HOME))
    (tmp_path / "served.yaml").write_text("name: classifier\nreference: ./weights\n")
    assert cli("repo", "rollback", "classifier", "--repository", root).code == 0
    (tmp_path / "project").mkdir()
    (tests := tmp_path / "project/test_release.py").write_text(FIXTURE_TESTS)
    pytester.runpytest_subprocess(tests, "--triton-repository", root).assert_outcomes(passed=2)
