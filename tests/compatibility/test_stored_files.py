"""What release 0.1.0 wrote still opens whole. write_stored_files.py says how it was made.

In its repository, version 1 of `classifier` passed, and version 2, with other weights, is served.
"""

import csv
import json
import tarfile
from pathlib import Path

import pytest

import tritonproof
from tests.compatibility.write_stored_files import PLACEHOLDER, replace_in_files
from tests.exporters.test_popef import python, server  # noqa: F401 (fixtures)

ARCHIVE = Path(__file__).with_name("stored-0.1.0.tar.xz")


@pytest.fixture(autouse=True)
def _stored_files(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        for entry in archive:
            path = tmp_path / entry.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(entry).read())
    replace_in_files(tmp_path, PLACEHOLDER, str(tmp_path))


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
