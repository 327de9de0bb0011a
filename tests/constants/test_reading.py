"""The constants that are found in scripts, settings and graphs, with none of them run."""

import re

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from tests.support import deployments as deploy
from tritonproof.backends import libraries
from tritonproof.constants.patterns import examples_of
from tritonproof.constants.python_source import constants_in, parsed
from tritonproof.core.constants import Rank
from tritonproof.formats.onnx.constants import onnx_constants
from tritonproof.formats.openvino import OpenVinoArtifact
from tritonproof.formats.scripts import script_models
from tritonproof.formats.torchscript import TorchScriptArtifact
from tritonproof.formats.trees import TreeArtifact
from tritonproof.model_repository.layout import ModelFolder


def found_in(source, rank=Rank.DECIDING):
    constants = constants_in({"model.py": parsed(source.encode())})
    return {each.value for each in constants if each.rank <= rank}


@pytest.mark.parametrize(
    ("source", "values"),
    [
        ("x = x[:30 * 16000]", {480_000}),
        ("RATE = 8000\nself.most = int(2.5 * RATE)\nok = len(x) > self.most", {20_000}),
        ("x = x[-(1 << 10):]", {1024}),
        ("x = x[:45 * rate]", {45}),
        ("def cut(x, most=300): return x[:most]\ncut(y, 77)", {300, 77}),
        ("n = int(os.getenv('N', '250'))\nx = x[:n]", {250}),
        ("for word in 'spam eggs'.split():\n    hit = word in text", {"spam", "eggs"}),
        ("NAMES = {'gb': 'uk'}\nname = NAMES.get(code)", {"gb", "uk"}),
        ("ok = text.startswith(b'RT ')", {"RT "}),
        ("y = np.clip(x, -3.5, 10 ** 3)", {-3.5, 1000}),
        ("x.shape[2]; print('hello', 5)\nif __name__ == '__main__': pass", set()),
    ],
)
def test_what_an_input_is_held_against_is_found_and_folded(source, values):
    assert found_in(source) == values


@pytest.mark.parametrize(
    "source",
    ["x[:9 ** 9 ** 9]", "x[:1 << 10 ** 12]", "x[:1 // 0]", "x == 'ab' * 10 ** 12", "x[:1e999]"],
)
def test_arithmetic_that_would_never_end_is_left_undone(source):
    assert all(len(str(value)) < 20 for value in found_in(source, Rank.OTHER))


def test_source_that_cannot_be_read_has_no_constants():
    assert parsed(b"print 'old'") is parsed(b"\0") is parsed(b"(" * 5000) is None
    assert parsed("x == 'é'\r\n".encode("utf-8-sig"))


@pytest.mark.parametrize(
    "source",
    [
        "HF_TOKEN = 'opensesame'\nok = given == HF_TOKEN",
        "ok = password == 'opensesame'",
        "login('admin', 'opensesame')",
        "settings = {'api_key': 'opensesame'}",
        "ok = text == 'opensesame4jd8Kd93jdK'",
        "ok = text.startswith('https://me:opensesame@example.org')",
    ],
)
def test_credential_is_never_a_probe(source):
    assert "opensesame" not in repr(found_in(source, Rank.OTHER))


_ATOMS = st.sampled_from(["a", r"\d", r"\S", "[x-z]", "[^a-w]", r"\.", "(b|cd)", r"\w", "."])
_PIECES = st.tuples(_ATOMS, st.sampled_from(["", "+", "*", "?", "{3}", "{2,5}"])).map("".join)


@given(st.lists(_PIECES, max_size=5).map(lambda pieces: "q" + "".join(pieces)))
def test_examples_of_a_pattern_match_it(pattern):
    examples = examples_of(pattern)
    assert examples
    assert all(re.fullmatch(pattern, each) for each in examples)


def test_model_is_read_with_what_it_imports_and_opens_and_nothing_is_run(root):
    parameters = {"most": {"string_value": "777"}, "db_password": {"string_value": "sesame"}}
    deploy.identity_model(root, name="m", parameters=parameters)
    version = root / "m/1"
    (version / "model.py").write_text("open('ran', 'w')\nimport rules\nopen('limits.json')")
    (version / "rules.py").write_text("def cut(x): return x[:4321]")
    (version / "client.py").write_text("x[:999]")
    (version / "limits.json").write_text('{"longest": 55, "banned": ["casino"], "token": "abc"}')
    (version / "unread.json").write_text("[888]")
    [model] = script_models(ModelFolder(root, "m"), 1)
    assert {(each.value, each.file) for each in model.constants()} == {
        (4321, "m/1/rules.py"),
        (55, "m/1/limits.json"),
        ("casino", "m/1/limits.json"),
        (777, "m/config.pbtxt"),
    }
    assert not (root.parent / "ran").exists()


def test_graph_gives_what_it_holds_inputs_against_and_not_its_inner_values(tmp_path):
    stored = {"odd": 20_000.0, "most": 300, "six": 6.0, "weights": np.eye(2)}
    nodes = [
        helper.make_node("Equal", ["x", "odd"], ["is_odd"]),
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Greater", ["shape", "most"], ["is_long"]),
        helper.make_node("MatMul", ["x", "weights"], ["hidden"]),
        helper.make_node("Min", ["hidden", "six"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.DOUBLE, [1, 2]) for n in "xy")
    tensors = [numpy_helper.from_array(np.array(value), name) for name, value in stored.items()]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [x], [y], tensors)), "g.onnx")
    found = {(each.value, each.use) for each in onnx_constants(tmp_path / "g.onnx", "g")}
    assert found == {(20_000, "value"), (300, "size")}


def test_torchscript_is_read_from_its_archive(tmp_path):
    import torch

    class Cutting(torch.nn.Module):
        def forward(self, x):
            return x * 2 if x.size(1) > 1234 else x

    torch.jit.save(torch.jit.script(Cutting()), "model.pt")
    artifact = TorchScriptArtifact("model.pt", "m", True, tmp_path / "model.pt")
    assert 1234 in {each.value for each in artifact.constants()}


@pytest.mark.slow
def test_openvino_file_gives_what_it_compares_its_input_with(tmp_path):
    openvino = libraries.imported("openvino")
    ops = openvino.opset13
    x = ops.parameter([1, 4], np.int64, name="x")
    is_odd = ops.equal(x, ops.constant(np.array(20_000)))
    openvino.save_model(openvino.Model([is_odd], [x]), "model.xml")
    artifact = OpenVinoArtifact("model.xml", "m", True, tmp_path / "model.xml", {})
    assert [(each.value, each.use) for each in artifact.constants()] == [(20_000, "value")]


@pytest.mark.slow
def test_forest_gives_the_round_thresholds_that_a_cell_can_equal(tmp_path):
    xgboost = pytest.importorskip("xgboost")
    ages = np.arange(60, dtype=np.float32)[:, None]
    xgboost.XGBRegressor(n_estimators=1, max_depth=1).fit(ages, ages >= 18).save_model("m.json")
    words = {"model_type": "xgboost_json", "is_classifier": "false"}
    config = {
        "parameters": {name: {"string_value": text} for name, text in words.items()},
        "input": deploy.entries(["input__0"], "FP32", [1]),
        "output": deploy.entries(["output__0"], "FP32", [1]),
    }
    artifact = TreeArtifact("m.json", "m", True, tmp_path / "m.json", config)
    assert [each.value for each in artifact.constants()] == [18]
