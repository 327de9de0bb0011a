import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from tests.support import surgery
from tritonproof.cli.main import app
from tritonproof.core.check_names import CheckName


def snapshot(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def test_check_publishes_a_pass_with_its_report(workshop, root, cli):
    result = cli("check", workshop.model(), "--report-dir", "out")
    assert result.code == 0
    assert result.out.startswith("PASS  bert-0 v1 · 12 examples")
    for part in ("Reference  EM", "Served     EM", "Triton 2.51.0 (embedded)", "ONNX Runtime 1."):
        assert part in result.out
    report = json.loads(Path("out/report.json").read_text())
    assert (report["schema_version"], report["verdict"], report["examples"]) == (1, "pass", 12)
    assert report["metrics"]["served"].keys() == {"exact_match", "f1"}
    names = [name for name in list(CheckName)[:12] if name != "batch-order"]
    names.insert(4, "batch-order")
    names += ["vocabulary", "extremes", "weights", "constants", "data", "coverage"]
    assert [check["name"] for check in report["checks"]] == names
    assert json.loads((root / "bert-0/1/manifest.json").read_text())["verdict"] == "pass"


def test_failed_check_publishes_nothing_and_its_case_replays(workshop, exported, cli):
    Path("qa.yaml").write_text(
        f"model: {workshop.model()}\nname: qa\ntriton_config: {{max_batch_size: 3}}"
    )
    before = snapshot(exported)
    result = cli("check", "qa.yaml", "--reference", workshop.model(seed=1))
    assert (result.code, "Not published" in result.out) == (1, True)
    assert snapshot(exported) == before
    assert cli("replay", "tritonproof-reports/qa/case-1.npz").code == 1


def test_second_spec_is_not_ignored_in_silence(cli):
    for name in ("a.yaml", "b.yaml"):
        Path(name).write_text("name: absent")
    assert "The second spec is ignored" in cli("validate", "a.yaml", "--spec", "b.yaml").err
    assert "ignored" not in cli("validate", "absent", "--spec", "b.yaml").err


def test_one_changed_weight_fails_until_it_is_put_back(exported, workshop, cli):
    import onnx

    path = exported / "qa/1/model.onnx"
    change = surgery.added((0, 0), 0.05)
    onnx.save(surgery.change_linear(onnx.load(path), "layer.3.output.dense", change), path)
    result = cli("validate", "qa")
    assert result.code == 1
    assert "First wrong module: bert.encoder.layer.3.output.dense" in result.out
    assert "model.onnx has changed since it was published" in result.out
    shutil.copy(workshop.repository() / "qa/1/model.onnx", path)
    assert cli("replay", "tritonproof-reports/qa/case-1.npz").code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./absent"], "absent does not exist"),
        (["not a hub id"], "neither a folder here nor a model"),
        (["broken.yaml"], "broken.yaml:2: unknown key 'limt'. Did you mean 'limit'?"),
        (["damaged"], "Cannot load the weights"),
        (["MODEL", "--data", "empty.json"], "empty.json holds no examples"),
        (["MODEL", "--data", "broken.jsonl"], "broken.jsonl:2:1: not valid JSON"),
        (["MODEL", "--data", "absent.json"], "absent.json does not exist"),
        (["MODEL", "--repository", "empty.json/inside"], "Cannot write to the repository"),
        (["MODEL", "--limit", "0"], "'limit' should be greater than 0"),
    ],
)
def test_bad_input_gets_one_message_and_touches_nothing(workshop, root, cli, arguments, message):
    Path("broken.yaml").write_text("model: a\nlimt: 3")
    Path("empty.json").touch()
    Path("broken.jsonl").write_text('{"question": "a", "context": "b"}\noops')
    (shutil.copytree(workshop.model(), Path("damaged")) / "model.safetensors").write_text("pointer")
    Path("out").mkdir()
    Path("out/report.json").write_text('{"verdict": "pass"}')
    words = [workshop.model() if word == "MODEL" else word for word in arguments]
    result = cli("check", *words, "--report-dir", "out")
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert not root.exists()
    assert json.loads(Path("out/report.json").read_text())["verdict"] == "error"


def test_mistakes_in_validate_and_replay(exported, cli):
    assert "Did you mean 'qa'" in cli("validate", "qaa").err
    assert "has no version 4" in cli("validate", "qa", "--model-version", 4).err
    assert cli("validate", "qa", "--device", "cuda:99").code == 3
    assert cli("replay", exported / "qa/config.pbtxt").code == 2
    (exported / "qa/1/manifest.json").unlink()
    unreferenced = cli("validate", "qa")
    assert (unreferenced.code, "--reference" in unreferenced.out) == (4, True), unreferenced.out


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tritonproof", "check", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "grpc"}


def command_paths(command, path=()):
    yield path
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_paths(inner, (*path, name))


@pytest.mark.parametrize("path", list(command_paths(typer.main.get_command(app))), ids=" ".join)
def test_help_shows_no_python_type(cli, path):
    result = cli(*path, "--help")
    assert (result.code, "Usage: tritonproof" in result.out) == (0, True)
    assert re.findall(r"<\w+", result.out) == []
