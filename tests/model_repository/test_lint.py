import codecs
import json
import re
import shutil

import pytest

from tests.support import deployments as deploy
from tests.support.deployments import LOGITS, TOKENS, entries, step
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.lint import lint


def errors(root, name="qa"):
    return "\n".join(str(f) for f in lint(ModelFolder(root, name)) if f.severity == "error")


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        (
            {"input": entries(["ids", *TOKENS], "INT64")},
            r"pbtxt:4: .*no input 'ids'.*names: input_ids",
        ),
        (
            {"input": entries(TOKENS, "INT32")},
            r"TYPE_INT32 in the config.*Set its data_type to TYPE_INT64",
        ),
        (
            {"output": entries(LOGITS, "FP32", [-1, -1])},
            r"batch axis is implicit.*Set its dims to \[-1\]",
        ),
        ({"max_batch_size": 0, "input": entries(TOKENS, "INT64")}, r"dims include the batch axis"),
        ({"input": entries(TOKENS, "INT64", [0])}, r"neither positive nor -1"),
        ({"version_policy": {"specific": {"versions": [7]}}}, r"version 7, which has no folder"),
        ({"default_model_filename": "best.onnx"}, r"best.onnx is missing"),
        ({"dynamic_batching": {"preferred_batch_size": [9]}}, r"above max_batch_size"),
    ],
)
def test_config_is_held_against_the_graph(workshop, root, changes, finding):
    deploy.onnx_model(root, workshop.graph(), **changes)
    assert re.search(finding, errors(root))


@pytest.mark.parametrize(
    ("steps", "finding"),
    [
        ([step("absent", TOKENS, LOGITS)], "'absent' is not in the repository"),
        ([step("inner", TOKENS, LOGITS, version=2)], "asks for version 2"),
        ([step("inner", TOKENS[:2], LOGITS)], "gets no token_type_ids"),
        ([step("inner", TOKENS, LOGITS, end_logits="end")], "nothing produces 'end_logits'"),
        (
            [step("inner", TOKENS, ["start", "end_logits"], start="start_logits")],
            "'start' is no output",
        ),
        ([step("inner", TOKENS, LOGITS, input_ids="end_logits")], "waits on its own output"),
        ([step("inner", TOKENS, LOGITS)] * 2, "'end_logits' is produced twice"),
    ],
)
def test_ensemble_wiring(workshop, root, steps, finding):
    deploy.wrapped(root, workshop.graph())
    assert errors(root) == ""
    deploy.ensemble(root, steps)
    assert finding in errors(root)


def test_ensemble_types_must_agree(workshop, root):
    deploy.wrapped(root, workshop.graph())
    deploy.ensemble(root, [step("inner", TOKENS, LOGITS)], entries(TOKENS, "INT32"))
    assert "'input_ids' is INT32 [-1, -1] in the ensemble and INT64" in errors(root)


@pytest.mark.parametrize(
    ("damage", "finding"),
    [
        (
            lambda qa: (qa / "1/model.onnx.data").unlink(),
            "external data model.onnx.data is missing",
        ),
        (lambda qa: (qa / "1/model.onnx.data").write_bytes(b"x"), "is shorter than"),
        (
            lambda qa: (qa / "1/model.onnx").write_text("version https://git-lfs"),
            "not an ONNX file",
        ),
        (lambda qa: (qa / "config.pbtxt").write_text('name: "a"'), "named 'a' and its folder 'qa'"),
        (
            lambda qa: (qa / "config.pbtxt").write_text("\n\nmax_batch: 3"),
            "pbtxt:3: error: cannot be",
        ),
        (lambda qa: (qa / "config.pbtxt").write_bytes(codecs.BOM_UTF8 + b"#"), "byte-order mark"),
        (lambda qa: (qa.parent / ".git").mkdir(), "takes this folder for a model"),
    ],
)
def test_damage_is_found_with_its_fix(exported, cli, damage, finding):
    assert cli("repo", "lint").code == 0
    damage(exported / "qa")
    result = cli("repo", "lint")
    assert (result.code, finding in result.out) == (1, True)
    assert all(item["fix"] for item in json.loads(cli("repo", "lint", "--json").out)["findings"])


def test_public_configs_raise_no_false_error(public_data, tmp_path):
    """They come with no model files and no steps, which are the only true errors."""
    absent = ("is missing", "is not in the repository")
    found = {}
    for path in sorted((public_data / "configs").iterdir()):
        root = tmp_path / path.stem
        (root / "model/1").mkdir(parents=True)
        shutil.copy(path, root / "model/config.pbtxt")
        name = configs.read(root / "model").get("name", "model")
        (root / "model").rename(root / name)
        findings = lint(ModelFolder(root, name))
        found[path.name[:2]] = [f for f in findings if not f.problem.endswith(absent)]
    assert len(found) == 18
    assert {number for number, findings in found.items() if findings} == {"29", "34", "38", "41"}
    assert all(finding.line for findings in found.values() for finding in findings)
