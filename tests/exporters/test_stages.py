import json
import shutil
from pathlib import Path

import pytest

import tritonproof
from tests.support import surgery
from tests.support.stock import stock_triton
from tritonproof import InputError
from tritonproof.model_repository import staging
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.spec.loading import load_spec
from tritonproof.workflows.dry_run import plan_export

LAYOUT = "0,2,2"


@pytest.fixture
def staged(workshop, root):
    return shutil.copytree(workshop.repository(stages=LAYOUT), root)


def test_ensemble_has_the_whole_models_signature_and_answers(workshop, staged):
    whole, ensemble = (ModelFolder(path, "qa").config() for path in (workshop.repository(), staged))
    assert [ensemble[key] for key in ("input", "output")] == [
        whole[key] for key in ("input", "output")
    ]
    tritonproof.validate(
        "qa", repository=workshop.repository(), golden="g.json", update_golden=True
    )
    report = tritonproof.validate("qa", golden="g.json", reference_first=True)
    passed = {check["name"] for check in report.checks if check["status"] == "pass"}
    assert (report.verdict, {"stages", "golden"} <= passed) == ("pass", True), str(report)


def test_changed_weight_is_reported_as_its_stage(staged, cli):
    change = surgery.added((3, 5), 0.05)
    surgery.edit_file(
        staged / "qa.v1.stage2/1/model.onnx",
        lambda g: surgery.change_linear(g, "layer.1.intermediate.dense", change),
    )
    result = cli("validate", "qa")
    assert (result.code, "First wrong stage: 2 (qa.v1.stage2)" in result.out) == (1, True), result
    assert "First wrong module: bert.encoder.layer.1.intermediate.dense" in result.out
    assert cli("repo", "verify").code == 1


@pytest.mark.slow
def test_stages_publish_roll_back_and_go_as_one(workshop, staged, cli, monkeypatch):
    def export(devices):
        return tritonproof.export(
            workshop.model(), name="qa", stages=LAYOUT, pipeline={"devices": devices}
        )

    move_in, moved = staging.move_in, []

    def interrupted(*arguments):
        if len(moved) == 2:
            raise KeyboardInterrupt
        moved.append(move_in(*arguments))

    with monkeypatch.context() as patch:
        patch.setattr(staging, "move_in", interrupted)
        with pytest.raises(KeyboardInterrupt):
            export("cpu")
    with stock_triton(staged) as server:
        assert server.ready_versions("qa") == [1]

    result = export("cpu,cuda:1,cpu")
    assert (result.version, result.reused) == (3, True)
    assert ModelFolder(staged, "qa.v3.stage2").config()["instance_group"][0]["gpus"] == [1]
    assert not list(staged.glob("qa.v2.*"))
    assert [cli("repo", *words).code for words in (["rollback", "qa"], ["lint"], ["verify"])] == [
        0
    ] * 3
    assert [model["name"] for model in json.loads(cli("repo", "list", "--json").out)["models"]] == [
        "qa"
    ]
    assert cli("repo", "prune", "--keep", "0").code == 0
    assert model_names(staged) == ["qa", "qa.v1.stage1", "qa.v1.stage2", "qa.v1.stage3"]
    (staged / "qa.v1.stage2/config.pbtxt").write_text("")
    assert "the config of qa.v1.stage2 is not" in cli("repo", "verify").out


@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert"])
def test_dry_run_finds_the_layers_and_accounts_for_every_weight(workshop, root, cli, architecture):
    model = workshop.model(architecture)
    plan = json.loads(cli("export", model, "--stages", "3", "--dry-run", "--json").out)
    assert [stage["layers"] for stage in plan["stages"]] == [1, 2, 1]
    [whole] = plan_export(load_spec(model, {}))["stages"]
    assert sum(stage["bytes"] for stage in plan["stages"]) == whole["bytes"]
    assert whole["bytes"] == pytest.approx((model / "model.safetensors").stat().st_size, rel=0.03)
    assert not root.exists()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("layers_per_ipu: [2, 3]", r"2 \+ 3 = 5 layers, and the model has 4"),
        ("stages: 5", "4 layers make 1 to 4 stages"),
        ("stages: 2,0,2", "Stage 2 is empty"),
        ("stages: 4\ndevice_iterations: 3", "3 < 4"),
        ("stages: 2\nmatmul_proportion: [0.1, 0.2, 0.3]", "3 entries, and the plan 2 stages"),
        ("stages: 2\nipus_per_replica: 4", "2 stages for 4 IPUs"),
        ("stages: 2\nembedding_serialization_factor: 3", r"2,000 = 3 × 666 \+ 2"),
        ("stages: 2\nlayers_per_ipu: [2, 2]", "set the same thing"),
        ("pipeline: {stages: 2, layers: bert.encoder.layers}", "Did you mean 'bert.encoder.layer'"),
    ],
)
def test_bad_plan_is_refused_with_its_arithmetic(workshop, root, lines, message):
    Path("s.yaml").write_text(f"model: {workshop.model()}\n{lines}")
    with pytest.raises(InputError, match=message):
        tritonproof.export("s.yaml")
    assert not root.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "precision"), [("vit", "fp32"), ("vit", "fp16"), ("embedder", "int8")]
)
def test_layouts_of_other_models_are_held_to_one_golden_file(workshop, root, kind, precision):
    layouts = ["whole", "1,1,0" if kind == "vit" else "0,1"]
    report = tritonproof.check(
        workshop.tiny(kind),
        name="m",
        layouts=layouts,
        precision=precision,
        margin=0.5,
        golden="g.json",
        update_golden=True,
    )
    assert (report.verdict, report.checks[-1]["name"][:15]) == ("pass", "layout m-stages"), str(
        report
    )
