"""`check` and `export` on a repository that already serves something."""

import json
import shutil
from pathlib import Path

import pytest

import tritonproof
from tests.support.buckets import copy_into, model_objects
from tests.support.publishing import publish
from tests.support.stock import stock_triton, wait_until
from tritonproof import InputError
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.serving.access import POLLING
from tritonproof.spec.loading import load_spec
from tritonproof.workflows.random_weights import protect_real_weights

BATCH_OF_3 = {"triton_config": {"max_batch_size": 3}}


def manifest(model, version=1):
    return json.loads((model / f"{version}/manifest.json").read_text())


def rewrite(model, version=1, **values):
    path = model / f"{version}/manifest.json"
    path.write_text(json.dumps(manifest(model, version) | values))


def as_first_release_wrote_it(model):
    rewrite(model, source={k: v for k, v in manifest(model)["source"].items() if k != "caveat"})


def change_times(folder):
    """Triton goes by the later of a file's mtime and ctime, and every write sets the ctime."""
    return {path: path.stat().st_ctime_ns for path in (folder, *folder.rglob("*"))}


def spec_file(model, **values):
    Path("m.yaml").write_text(json.dumps({"model": str(model), "name": "m"} | values))
    return "m.yaml"


@pytest.fixture
def emptied(workshop, tmp_path):
    """The folder of the tiny classifier, with its weights deleted."""
    ignored = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(workshop.tiny("sentiment"), tmp_path / "emptied", ignore=ignored)


@pytest.mark.parametrize("command", ["check", "export"])
@pytest.mark.parametrize("record", ["current", "first release", "damaged"])
def test_config_alone_does_not_go_over_real_weights(deploy, emptied, cli, command, record):
    model = deploy("sentiment")
    if record == "first release":
        as_first_release_wrote_it(model)
    if record == "damaged":
        (model / "1/manifest.json").write_text("{")
    result = cli(command, emptied, "--name", "m", "--overwrite-config")
    assert result.code == 2
    assert "has no weights, so they would be random, and version 1 of 'm'" in result.err
    assert sorted(path.name for path in model.iterdir()) == ["1", "config.pbtxt"]


@pytest.mark.slow
def test_pytest_does_not_put_a_config_alone_over_real_weights(deploy, emptied, pytester, root):
    model = deploy("sentiment")
    spec = Path(spec_file(emptied)).absolute()
    result = pytester.runpytest_subprocess("--triton-spec", spec, "--triton-repository", root)
    assert result.ret != 0
    assert "has no weights, so they would be random" in result.stdout.str()
    assert not (model / "2").exists()


@pytest.mark.slow
def test_random_weights_go_over_real_ones_when_allowed_and_say_so(deploy, emptied, cli):
    deploy("sentiment")
    result = cli("check", spec_file(emptied, allow_random_weights=True))
    assert result.code == 0
    assert "random weights" in result.out.splitlines()[0]
    assert ["random weights" in line for line in cli("repo", "list").out.splitlines()[1:]] == [0, 1]
    assert "pass, random weights" in cli("export", emptied, "--name", "m").out


@pytest.mark.slow
def test_first_releases_random_version_is_known_by_its_identity_or_its_note(emptied, root):
    def try_again():
        spec = load_spec(emptied, {})
        protect_real_weights(Checkpoint(spec), spec, ModelFolder(root, "m"))

    tritonproof.export(emptied, name="m", weights_seed=7)
    as_first_release_wrote_it(root / "m")
    try_again()
    with (emptied / "config.json").open("a") as config:
        config.write("\n")
    with pytest.raises(InputError, match="may have real ones"):
        try_again()
    rewrite(root / "m", validation={"notes": ["All weights are random (seed 7)."]})
    try_again()


def test_export_with_serve_says_that_it_moved_serving_off_a_passed_version(workshop, deploy, cli):
    rewrite(deploy("sentiment"), verdict="pass")
    model = workshop.tiny("sentiment")
    assert cli("export", spec_file(model)).out.startswith("UNCHANGED  m v1 · pass")
    moved = cli("export", spec_file(model, **BATCH_OF_3), "--serve").out
    assert moved.startswith("UPDATED  m v2 · unvalidated")
    assert "Version 1 (pass) was served before" in moved
    assert cli("repo", "rollback", "m").code == 0
    reset = cli("export", spec_file(model, margin=0.5, serve=True)).out
    assert reset.startswith("UPDATED  m v1 · unvalidated")
    assert "Its verdict was pass" in reset


@pytest.mark.parametrize(
    "record", [{"verdict": "pass"}, {"verdict": "inconclusive", "accepted_inconclusive": True}]
)
def test_export_leaves_served_what_a_check_published(workshop, deploy, cli, root, record):
    model = deploy("sentiment")
    rewrite(model, **record)
    before = (model / "config.pbtxt").read_text(), change_times(model / "1")
    spec = spec_file(workshop.tiny("sentiment"), **BATCH_OF_3)
    held = cli("export", spec)
    assert (held.code, held.out.startswith("HELD  m v2 · unvalidated")) == (0, True)
    assert f"Version 1 ({record['verdict']}) is still served" in held.out
    assert "--serve" in held.err
    again = tritonproof.export(spec)
    assert (again.version, again.served, again.previous_version) == (2, False, 1)
    assert ((model / "config.pbtxt").read_text(), change_times(model / "1")) == before
    assert "not released" in cli("repo", "list").out
    assert tritonproof.export(spec, serve=True).served
    assert (ModelFolder(root, "m").current_version(), manifest(model, 2)["released"]) == (2, True)


@pytest.mark.parametrize("verdict", ["pass", "fail"])
def test_export_under_another_standard_erases_no_verdict(workshop, deploy, cli, verdict):
    model = deploy("sentiment")
    rewrite(model, verdict=verdict)
    before = manifest(model)
    result = cli("export", spec_file(workshop.tiny("sentiment"), margin=0.5))
    assert f"keeps its verdict ({verdict})" in result.err
    assert manifest(model) == before


def test_export_does_not_serve_a_failed_version_again(workshop, deploy, root):
    model = deploy("sentiment")
    source = workshop.tiny("sentiment")
    tritonproof.export(source, name="m", **BATCH_OF_3)
    rewrite(model, verdict="fail")
    assert tritonproof.export(source, name="m").verdict == "fail"
    assert ModelFolder(root, "m").current_version() == 2


@pytest.mark.slow
def test_triton_serves_the_pass_beside_a_held_ensemble(workshop, deploy, root):
    rewrite(deploy("sentiment"), verdict="pass")
    tritonproof.export(workshop.tiny("sentiment"), name="m", interface="raw")
    assert ModelFolder(root, "m").stages()
    with stock_triton(root) as server:
        assert server.ready_versions("m") == [1]
    assert tritonproof.check(workshop.tiny("sentiment"), name="m", interface="raw").version == 2
    assert ModelFolder(root, "m").current_version() == 2


@pytest.mark.slow
def test_polling_triton_loads_nothing_again_for_a_repeated_check(workshop, deploy, root):
    model = deploy("sentiment")
    source = workshop.tiny("sentiment")
    assert tritonproof.check(source, name="m").verdict == "pass"
    before = change_times(model)
    with stock_triton(root, *POLLING) as server:
        assert tritonproof.check(source, name="m", seed=1).verdict == "pass"
        # Once it has found this model, it has polled since the check.
        publish(root)
        wait_until(lambda: server.ready_versions("adder"))
        assert "".join(server.log.lines()).count("loading: m:1") == 1
    assert change_times(model) == before


@pytest.mark.slow
def test_repeated_check_writes_nothing_to_a_model_in_a_bucket(workshop, deploy, root, bucket):
    rewrite(deploy("sentiment"), verdict="pass")
    copy_into(bucket, root)
    before = model_objects(bucket)
    assert tritonproof.check(workshop.tiny("sentiment"), name="m", repository=bucket).published
    assert model_objects(bucket) == before


@pytest.mark.slow
def test_tune_touches_no_served_file(deploy):
    model = deploy("sentiment")
    before = change_times(model)
    assert tritonproof.tune("m", latency_bound=1000, budget=1).candidates
    assert change_times(model) == before


@pytest.mark.slow
def test_export_publishes_every_layout_or_none(workshop, exported, cli):
    spec = {"name": "qa", "layouts": [1, [2, 2]]}
    assert cli("export", spec_file(workshop.model(), layouts=[1, 9], name="other")).code == 2
    assert not (exported / "other").exists()
    assert cli("export", spec_file(workshop.model(), **spec), "--dry-run").out.count("PLAN") == 2
    lines = cli("export", "m.yaml").out.splitlines()
    assert [line.split()[:2] for line in lines] == [
        ["UNCHANGED", "qa"],
        ["EXPORTED", "qa-stages-2-2"],
    ]
    assert (exported / "qa-stages-2-2/1/manifest.json").is_file()
    assert [each.name for each in tritonproof.export("m.yaml").layouts] == ["qa-stages-2-2"]


@pytest.mark.slow
def test_failed_recheck_is_recorded_and_says_what_stays_served(workshop, deploy, cli):
    model = deploy("sentiment")
    spec = spec_file(workshop.tiny("sentiment"), **BATCH_OF_3)
    assert cli("export", spec).code == 0
    rewrite(model, 2, verdict="pass")
    result = cli("check", spec, "--reference", workshop.tiny("sentiment", 1), "--report-dir", "out")
    assert result.code == 1
    assert "Version 2 (fail) is still served" in result.out
    assert "goes back to version 1" in result.out
    serving = json.loads(Path("out/report.json").read_text())["serving"]
    assert (serving["version"], serving["verdict"]) == (2, "fail")
    assert "* 2   fail" in cli("repo", "list").out
    assert manifest(model, 2)["validation"]["reference"]["model"].endswith("sentiment-1")
    assert cli("export", spec).out.startswith("UNCHANGED  m v2 · fail")


@pytest.mark.slow
def test_failed_candidate_leaves_the_served_verdict_and_a_pass_clears_a_failure(workshop, deploy):
    model = deploy("sentiment")
    source = workshop.tiny("sentiment")
    rewrite(model, verdict="pass")
    other = str(workshop.tiny("sentiment", 1))
    report = tritonproof.check(source, name="m", reference=other, **BATCH_OF_3)
    assert (report.verdict, manifest(model)["verdict"]) == ("fail", "pass")
    assert "Version 1 (pass) is still served." in str(report)
    rewrite(model, verdict="fail")
    assert tritonproof.check(source, name="m").serving is None
    assert manifest(model)["verdict"] == "pass"


def test_check_that_cannot_export_says_what_is_served(deploy):
    import torch

    class Untraceable(torch.nn.Module):
        def forward(self, x):
            return torch.tensor(x.detach().numpy().cumsum(1)) if x.sum() > 0 else x

    deploy("sentiment")
    with pytest.raises(tritonproof.TritonproofError, match=r"Version 1 \(unvalidated\) is still"):
        tritonproof.check(Untraceable(), name="m", example_inputs=torch.rand(2, 4))
