"""Each command, end to end, on a repository in a real MinIO."""

import json
import tarfile
from pathlib import Path

import pytest

import tritonproof
from tests.compatibility.test_stored_files import ARCHIVE
from tests.compatibility.write_stored_files import PLACEHOLDER, replace_in_files
from tests.support.buckets import copy_into, model_objects
from tests.support.publishing import folder_in

pytestmark = pytest.mark.slow


def test_repository_of_the_first_release_lists_verifies_and_validates(bucket, cli, tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        for entry in archive:
            (tmp_path / entry.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / entry.name).write_bytes(archive.extractfile(entry).read())
    replace_in_files(tmp_path, PLACEHOLDER, str(tmp_path))
    copy_into(bucket, "model_repository")
    local = cli("repo", "list").out
    Path("model_repository").rename("gone")
    place = {"repository": bucket}

    assert cli("repo", "list", "--repository", bucket).out == local
    staged = tritonproof.validate("staged", limit=2, **place)
    assert staged.verdict == "pass", str(staged)
    assert tritonproof.validate("classifier.yaml", model_version=1, **place).verdict == "pass"
    verified = json.loads(cli("repo", "verify", "--repository", bucket, "--json").out)
    assert [model["verified"] for model in verified["models"]] == [[1, 2], [1], [1]]
    assert verified["ok"]

    # The saved case names the bucket, so it replays on whatever that serves.
    assert tritonproof.validate("classifier.yaml", report_dir="out", **place).verdict == "fail"
    assert tritonproof.replay("out/case-1.npz").verdict == "fail"
    assert cli("repo", "rollback", "classifier", "--repository", bucket).code == 0
    assert tritonproof.replay("out/case-1.npz").verdict == "pass"


def test_export_bench_and_serve(bucket, workshop, cli):
    copy_into(bucket, workshop.export_of("sentiment"))
    options = {"name": "m", "repository": bucket, "triton_config": {"max_batch_size": 2}}
    export = tritonproof.export(workshop.tiny("sentiment"), **options)
    assert (export.path, export.reused) == (f"{bucket}/m/2", True)
    load = {"clients": [1], "request_types": ["sync"], "window": 0.1, "max_windows": 3}
    report = tritonproof.bench("m", repository=bucket, benchmark_only=True, benchmark=load)
    assert (report.version, report.exit_code) == (2, 0)
    with tritonproof.serve(repository=bucket) as server:
        assert server.models == ("m",)


def test_pytest_session_stages_its_model_in_the_bucket(bucket, workshop, pytester):
    copy_into(bucket, workshop.export_of("sentiment"))
    pytester.makepyfile(
        f"""
        import pytest

        @pytest.mark.triton(
            "{workshop.tiny("sentiment")}", name="m", triton_config={{"max_batch_size": 2}}
        )
        def test_it(served_model, model_repository):
            report = served_model.validate(limit=2)
            assert (report.verdict, report.version, model_repository) == ("pass", 2, "{bucket}")
        """
    )
    pytester.runpytest_subprocess("--triton-repository", bucket).assert_outcomes(passed=1)
    assert "m/2/model.onnx" in model_objects(bucket)
    assert folder_in(bucket, "m").current_version() == 1
