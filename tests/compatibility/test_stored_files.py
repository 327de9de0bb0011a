"""What release 0.1.0 wrote still opens whole. write_stored_files.py says how it was made.

In its repository, version 1 of `classifier` passed, and version 2, with other weights, is served.
"""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton

import tritonproof
from tests.compatibility.write_stored_files import unpack
from tests.exporters.test_popef import python, server  # noqa: F401 (fixtures)
from tests.support.buckets import copy_into

# From an early build, with version 1 of every format.
ARCHIVE = Path(__file__).with_name("stored-0.1.0.tar.xz")
# From the release itself, with version 2 of saved cases, golden files and poptorch.json.
RELEASE_ARCHIVE = Path(__file__).with_name("stored-0.1.0-5c94867.tar.xz")
ARCHIVES = {"early": ARCHIVE, "release": RELEASE_ARCHIVE}
only_in_the_release = pytest.mark.parametrize("build", ["release"])


@pytest.fixture(params=ARCHIVES)
def build(request):
    return request.param


@pytest.fixture(autouse=True)
def _stored_files(build, tmp_path):
    unpack(ARCHIVES[build], tmp_path)


def listing(cli, name):
    [model] = json.loads(cli("repo", "list", name, "--json").out)["models"]
    return model["current"], {entry["version"]: entry["verdict"] for entry in model["versions"]}


def statuses(report):
    return {check["name"]: check["status"] for check in report.checks}


def keys_in(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item, f"{path}[]")}
    if isinstance(value, dict):
        return {path}.union(*(keys_in(item, f"{path}.{key}") for key, item in value.items()))
    return {path} if not path.endswith("[]") else set()


def lost_keys(folder, report):
    """The keys, at any depth, that the stored report has and a new one of the same run lacks."""
    stored = json.loads(Path(folder, "report.json").read_text())
    # Which examples differ, and in what, is a finding of one run and no part of the format.
    stored.pop("differences")
    return sorted(keys_in(stored) - keys_in(report.to_dict()))


def test_archive_holds_the_formats_that_it_is_kept_for(build):
    files = ["classifier-golden.json", "generator-golden.json", *Path().rglob("poptorch.json")]
    stored = [Path(file).read_text() for file in files]
    for path in Path().rglob("case-1.npz"):
        with np.load(path) as case:
            stored.append(str(case["index"]))
    versions = [json.loads(text)["format_version"] for text in stored]
    assert versions == {"early": [1] * 4, "release": [2] * 5}[build]


def test_repository_is_listed_with_its_verdicts(cli):
    assert listing(cli, "classifier") == (2, {1: "pass", 2: "unvalidated"})
    assert listing(cli, "generator") == (1, {1: "pass"})
    assert listing(cli, "staged") == (1, {1: "unvalidated"})


@pytest.mark.parametrize("repository", ["model_repository", "ipu_repository"])
def test_repository_verifies_until_a_file_changes(cli, repository):
    result = cli("repo", "verify", "--repository", repository, "--json")
    assert result.code == 0
    assert all(model["verified"] for model in json.loads(result.out)["models"])
    assert cli("repo", "lint", "--repository", repository).code == 0
    [path] = [*Path(repository).rglob("generation.json"), *Path(repository).rglob("poptorch.json")]
    path.write_text("{}")
    assert cli("repo", "verify", "--repository", repository).code == 1


def test_rollback_restores_the_config_of_the_earlier_version(cli, root):
    assert cli("repo", "rollback", "classifier").code == 0
    assert listing(cli, "classifier")[0] == 1
    assert "max_batch_size: 4" in (root / "classifier/config.pbtxt").read_text()


def test_suite_and_its_spec_are_collected(pytester, tmp_path):
    arguments = ("--triton-spec", tmp_path / "suite.yaml", "--collect-only", "-q")
    collected = pytester.runpytest_subprocess(*arguments).outlines
    assert {"triton::classifier::verdict", "triton::generator::verdict"} <= set(collected)


@pytest.mark.slow
def test_saved_case_fails_until_the_right_version_is_served(cli):
    assert tritonproof.replay("failed/case-1.npz").verdict == "fail"
    assert cli("repo", "rollback", "classifier").code == 0
    assert tritonproof.replay("failed/case-1.npz").verdict == "pass"


@pytest.mark.slow
def test_spec_validates_with_its_golden_file_and_gives_the_released_keys():
    passed = tritonproof.validate("classifier.yaml", model_version=1)
    assert (passed.verdict, statuses(passed)["golden"]) == ("pass", "pass"), str(passed)
    assert (passed.examples, passed.limits["max_length"]) == (2, 24)
    assert lost_keys("passed", passed) == []
    failed = tritonproof.validate("classifier.yaml")
    assert (failed.verdict, failed.diagnosis["stage"]) == ("fail", "export")
    assert lost_keys("failed", failed) == []


@pytest.mark.slow
def test_golden_file_alone_tells_the_versions_apart():
    for version, status in ((1, "pass"), (2, "fail")):
        report = tritonproof.validate("classifier.yaml", golden_only=True, model_version=version)
        assert (report.verdict, statuses(report)["golden"]) == (status, status), str(report)


@pytest.mark.slow
def test_ensemble_validates_by_its_manifest_alone():
    report = tritonproof.validate("staged", limit=2)
    assert (report.verdict, statuses(report)["stages"]) == ("pass", "pass"), str(report)


@pytest.mark.slow
def test_generating_model_validates_with_its_golden_file():
    report = tritonproof.validate("generator", limit=2, golden="generator-golden.json")
    assert (report.verdict, statuses(report)["golden"]) == ("pass", "pass"), str(report)
    assert report.generation["max_new_tokens"] == 4
    assert lost_keys("generated", report) == []


@pytest.mark.slow
def test_compiled_model_validates_against_poptorch(python, server):  # noqa: F811
    options = {"reference_runtime": "poptorch", "poplar_python": python, "server": server}
    report = tritonproof.validate("compiled", repository="ipu_repository", limit=2, **options)
    assert (report.verdict, report.reference["device"]) == ("pass", "ipu"), str(report)


@pytest.mark.slow
def test_report_serves_as_a_baseline():
    settings = {"baseline": "baseline/report.json"}
    report = tritonproof.bench(
        "classifier.yaml", model_version=1, benchmark=settings, report_dir="new"
    )
    # Whether the gate is met depends on the machine.
    [gate] = [check for check in report.checks if check["name"] == "regression"]
    assert "than the baseline at 1 sync, batch 1" in gate["detail"]
    assert lost_keys("baseline", report) == []
    old, new = (Path(f, "benchmark.csv").read_text().splitlines() for f in ("baseline", "new"))
    columns = next(csv.reader(old))
    assert next(csv.reader(new))[: len(columns)] == columns


@pytest.mark.slow
def test_next_version_is_published_beside_the_old_ones(cli):
    report = tritonproof.check("classifier.yaml", triton_config={"max_batch_size": 2})
    assert (report.verdict, report.published) == ("pass", True), str(report)
    assert listing(cli, "classifier") == (3, {1: "pass", 2: "unvalidated", 3: "pass"})
    assert cli("repo", "rollback", "classifier", "--to", 1).code == 0
    assert cli("repo", "verify").code == 0


@only_in_the_release
@pytest.mark.slow
def test_saved_generation_fails_on_other_weights_and_passes_on_the_right_ones():
    case = "misgenerated/case-1.npz"
    assert tritonproof.replay(case).verdict == "fail"
    assert tritonproof.replay(case, repository="model_repository").verdict == "pass"


@only_in_the_release
@pytest.mark.slow
def test_raw_export_validates_by_its_manifest_and_its_scripts_answer_a_client():
    from transformers import pipeline

    report = tritonproof.validate("raw", repository="more_models", limit=2)
    assert (report.verdict, statuses(report)["integrity"]) == ("pass", "pass"), str(report)
    text = triton.InferInput("text", [1, 1], "BYTES")
    text.set_data_from_numpy(np.array([["It rained."]], object))
    with (
        tritonproof.serve("raw", repository="more_models") as running,
        triton.InferenceServerClient(running.grpc_address) as client,
    ):
        answer = client.infer("raw", [text])
    [expected] = pipeline("text-classification", "./weights")("It rained.")
    assert answer.as_numpy("label").item().decode() == expected["label"]
    assert answer.as_numpy("score").item() == pytest.approx(expected["score"], abs=1e-5)


@only_in_the_release
@pytest.mark.slow
def test_stateful_export_validates_with_its_spec():
    report = tritonproof.validate("forecaster.yaml")
    assert (report.verdict, statuses(report)["unfinished"]) == ("pass", "pass"), str(report)


@only_in_the_release
@pytest.mark.slow
def test_bucket_is_changed_once_its_lease_is_released_and_not_while_it_is_held(bucket, cli):
    def repo(*words):
        return cli("repo", *words, "--repository", bucket)

    lease = Path("bucket/.tritonproof=classifier=lease")
    released = lease.read_bytes()
    lease.write_bytes(Path("held-lease.json").read_bytes())
    copy_into(bucket, "bucket")
    assert repo("verify").code == 0
    refused = repo("rollback", "classifier", "--lock-timeout", 1)
    assert refused.code == 3
    assert "build-host" in refused.err

    lease.write_bytes(released)
    copy_into(bucket, "bucket")
    assert repo("rollback", "classifier", "--lock-timeout", 1).code == 0
    [model] = json.loads(repo("list", "--json").out)["models"]
    assert (model["current"], [entry["version"] for entry in model["versions"]]) == (1, [1, 2])
