import codecs
import json
import re
import shutil

import pytest

from tests.support import config_rules as rules
from tests.support import deployments as deploy
from tests.support.deployments import LOGITS, TOKENS, entries, step
from tests.support.native_cases import deploy_case
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.lint import lint
from tritonproof.model_repository.onnx_graph import read_signature
from tritonproof.model_repository.releases import release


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


def findings_of(root, case, target=None):
    deploy_case(root, case)
    return lint(ModelFolder(root, case["name"]), target)


@pytest.mark.parametrize("case", rules.RULES, ids=lambda case: case["name"])
def test_rule_gives_an_error_only_if_triton_refuses(root, case):
    findings = findings_of(root, case)
    assert all(finding.severity == "warning" for finding in findings) == case["loads"]
    assert case["words"] in str(findings[0]) if case["words"] else findings == []


@pytest.mark.parametrize("source", ["simple_sequence", "03-server-simple_dyna_sequence"])
def test_sequence_controls_raise_no_warning(root, request, source):
    """Triton's examples of these names feed their controls to the graph, and list them nowhere."""
    controls = {"START": "int32", "READY": "int32"}
    if source == "simple_sequence":
        flags = "control { kind: CONTROL_SEQUENCE_%s int32_false_true: [0, 1] }"
        batcher = "".join(rules.control(flags % name, name) for name in controls)
        config = f"""platform: "onnxruntime_onnx" max_batch_size: 8
            sequence_batching {{ {batcher} }}
            input {{ name: "INPUT" data_type: TYPE_INT32 dims: [1] }}
            output {{ name: "OUTPUT" data_type: TYPE_INT32 dims: [1] }}"""
    else:
        controls |= {"END": "int32", "CORRID": "uint64"}
        config = (request.getfixturevalue("public_data") / f"configs/{source}.pbtxt").read_text()
    inputs = "".join(f", {kind}[N,1] {name}" for name, kind in controls.items())
    graph = f"(int32[N,1] INPUT{inputs}) => (int32[N,1] OUTPUT) {{ OUTPUT = Add(INPUT, START) }}"
    case = rules.model(source.rpartition("-")[2], graph=graph, config=config)
    assert findings_of(root, case) == []


@pytest.mark.parametrize(("second", "warnings"), [("u", 0), ("a", 1)])
def test_states_whose_names_sort_differently_get_a_warning(root, second, warnings):
    graph = f"""(float[N,3] x, float[N,3] h, float[N,3] s)
        => (float[N,3] y, float[N,3] t, float[N,3] {second})
        {{ y = Add(h, s) t = Neg(x) {second} = Abs(x) }}"""
    states = rules.state(source="h", target="t") + rules.state(source="s", target=second)
    findings = findings_of(root, rules.model("m", f"sequence_batching {{ {states} }}", graph))
    assert [f.severity for f in findings if "sorting" in f.problem] == ["warning"] * warnings
    assert len(findings) == warnings


@pytest.mark.parametrize(
    ("case", "first"),
    [
        (rules.model("m", graph=rules.BFLOAT, tensors=""), "26.03"),
        (
            rules.model("m", rules.accelerator("gpu", "cuda") + "instance_group {kind: KIND_GPU}"),
            "24.06",
        ),
    ],
)
def test_rules_follow_the_release(root, case, first):
    [finding] = {f.severity for f in findings_of(root, case, release("24.05"))}
    assert finding == "error"
    assert lint(ModelFolder(root, "m"), release(first)) == []


def test_frozen_axis_is_blamed_on_the_export(root):
    [case] = [case for case in rules.RULES if case["name"] == "narrower_than_declared"]
    [finding] = findings_of(root, case)
    assert (finding.stage, finding.file) == ("export", "narrower_than_declared/1/model.onnx")


@pytest.mark.parametrize(
    ("graph", "batch"),
    [(rules.NEGATE.replace("3] y", "T] y"), 4), ("(float x) => (float y) { y = Neg(x) }", 0)],
    ids=["narrower_than_declared", "scalar"],
)
def test_config_derived_from_a_graph_is_one_that_loads(root, graph, batch):
    deploy_case(root, rules.model("qa", graph=graph))
    signature = read_signature(root / "qa/1/model.onnx")
    config = configs.derive("qa", {"backend": "onnxruntime"}, signature, {"max_batch_size": batch})
    deploy.write_config(root / "qa", config)
    assert lint(ModelFolder(root, "qa")) == []


def test_config_that_a_script_may_complete_is_not_held_to_be_final(root):
    deploy.write_config(root / "qa", {"backend": "python", "input": [{"name": "x"}]})
    (root / "qa/1/model.py").write_text("def auto_complete_config(): ...")
    assert errors(root) == ""
    (root / "qa/1/model.py").write_text("")
    assert "input 'x' has no dims" in errors(root)


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({"instance_group": [{"count": 1}]}, "an ensemble cannot have instance_group"),
        ({"output": entries(LOGITS[:1], "FP32")}, "'end_logits' is produced, but is no output"),
        ({"platform": "onnxruntime_onnx"}, "ensemble_scheduling needs its platform"),
    ],
)
def test_ensemble_settings(workshop, root, change, finding):
    deploy.wrapped(root, workshop.graph())
    deploy.write_config(root / "qa", configs.read(root / "qa") | change)
    assert finding in errors(root)


def test_step_without_a_config_is_completed_from_its_graph(workshop, root):
    deploy.wrapped(root, workshop.graph())
    (root / "inner/config.pbtxt").unlink()
    assert "the step 'inner' takes 4 rows, and the ensemble 8" in errors(root)
