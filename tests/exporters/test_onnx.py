import json
import sys

import onnx
import pytest

import tritonproof
from tritonproof import InputError
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.onnx_graph import read_facts


@pytest.mark.parametrize("precision", ["fp16", "int8", None])
def test_graph_is_dynamic_with_external_weights_and_no_local_paths(workshop, precision):
    options = {"precision": precision} if precision else {}
    path = workshop.repository(**options) / "qa/1/model.onnx"
    onnx.checker.check_model(path, full_check=True)
    facts = read_facts(path)
    assert facts.precision == (precision or "fp32")
    assert {tensor.shape for tensor in [*facts.inputs, *facts.outputs]} == {(-1, -1)}
    assert list(facts.external_data) == ["model.onnx.data"]
    for local in (sys.prefix, str(workshop.folder), "site-packages", "scratch", ".py"):
        assert local.encode() not in path.read_bytes()


def test_config_and_manifest_describe_the_export(exported, workshop):
    config = ModelFolder(exported, "qa").config()
    assert [entry["name"] for entry in config["input"]] == [
        "input_ids",
        "attention_mask",
        "token_type_ids",
    ]
    assert (config["dynamic_batching"], config["instance_group"]) == ({}, [{"count": 1}])
    assert config["version_policy"] == {"specific": {"versions": ["1"]}}
    manifest = json.loads((exported / "qa/1/manifest.json").read_text())
    assert (manifest["format_version"], manifest["verdict"]) == (1, "unvalidated")
    assert manifest["source"]["model"] == manifest["spec"]["model"] == str(workshop.model())
    assert manifest["files"].keys() == {"model.onnx", "model.onnx.data"}
    assert {"torch", "transformers", "onnx"} <= manifest["libraries"].keys()


@pytest.fixture
def no_tracing(monkeypatch):
    monkeypatch.setattr(
        "tritonproof.exporters.onnx.traced", lambda *_, **__: pytest.fail("exported again")
    )


def test_unchanged_model_is_not_exported_again(exported, workshop, no_tracing):
    result = tritonproof.export(workshop.model(), name="qa")
    assert (result.version, result.reused) == (1, True)


def test_pass_does_not_outlive_the_standard_that_it_met(exported, workshop, no_tracing):
    loose = {"name": "qa", "limits": {"max_length": 32}}
    tritonproof.check(workshop.model(), **loose).assert_passed()
    assert tritonproof.export(workshop.model(), **loose).verdict == "pass"
    assert tritonproof.export(workshop.model(), name="qa", serve=True).verdict == "unvalidated"


def test_config_override_makes_a_version_from_the_same_files(exported, workshop, no_tracing):
    override = {
        "max_batch_size": 4,
        "dynamic_batching": {"max_queue_delay_microseconds": 50},
        "input": [{"name": "input_ids", "dims": [64]}],
        "parameters": {"intra_op_thread_count": 1, "note": 'a "quoted" } line\n'},
    }
    assert tritonproof.export(workshop.model(), name="qa", triton_config=override).version == 2
    config = ModelFolder(exported, "qa").config()
    assert config["max_batch_size"] == 4
    assert [entry["dims"] for entry in config["input"]] == [["64"], ["-1"], ["-1"]]
    assert config["parameters"]["note"]["string_value"] == 'a "quoted" } line\n'


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"triton_config": {"dynamic_batching": {"max_queue_delay": 1}}},
            "Did you mean 'max_queue_delay_mi",
        ),
        (
            {"triton_config": {"max_batch_size": "many"}},
            "'triton_config.max_batch_size' is not valid",
        ),
        ({"triton_config": {"version_policy": {}}}, "repo rollback"),
        (
            {"triton_config": {"input": [{"name": "input_ids", "dims": [-1, -1]}]}},
            "axis is implicit",
        ),
        ({"precision": "bf16"}, "made elsewhere"),
        ({"triton_release": "22.12"}, "23.03 or later"),
    ],
)
def test_setting_that_cannot_work_publishes_nothing(exported, workshop, options, message):
    with pytest.raises(InputError, match=message):
        tritonproof.export(workshop.model(), name="qa", **options)
    assert ModelFolder(exported, "qa").versions() == [1]


@pytest.mark.slow
def test_older_release_gets_an_older_opset_and_lint_knows(workshop, exported, cli):
    old = workshop.repository(triton_release="23.12")
    facts = read_facts(old / "qa/1/model.onnx")
    assert (facts.opset, facts.ir_version) == (19, 9)
    assert cli("repo", "lint", "--repository", old, "--triton-release", "23.12").code == 0
    assert "opset 20" in cli("repo", "lint", "--triton-release", "23.12").out
    assert cli("repo", "lint", "--triton-release", "24.12").code == 0


@pytest.mark.slow
def test_config_override_applies_to_export_and_reference_alike(workshop):
    root = workshop.repository(config_overrides={"is_decoder": True})
    assert tritonproof.validate("qa", repository=root).verdict == "pass"
    assert tritonproof.validate("qa", repository=root, reference=workshop.model()).verdict == "fail"
