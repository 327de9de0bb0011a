"""PopEF, against the stand-ins in tests/support/poplar_sdk unless a test is marked `ipu`."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

import tritonproof
from tests.support.poplar import STAND_INS, poplar_server, script, sdk_python
from tritonproof.model_repository.layout import ModelFolder

EXAMPLE = Path(__file__).parents[2] / "examples/squad-large-384.yaml"
SMALL = {
    "layers_per_ipu": [1, 3],
    "micro_batch_size": 2,
    "sequence_length": 48,
    "embedding_serialization_factor": 4,
}


@pytest.fixture
def python(request, tmp_path):
    real = getattr(request, "param", sys.executable)
    if real is None:
        pytest.skip("set TRITONPROOF_TEST_POPLAR_PYTHON to a Python 3.8 with torch 2.0.1")
    return sdk_python(tmp_path / "python", real)


@pytest.fixture
def server(tmp_path, python):
    return poplar_server(tmp_path, python)


def compiled(folder):
    return json.loads((folder / "executable.popef").read_bytes().split(b"\n", 2)[1])


OLD_PYTHON = pytest.param(
    os.environ.get("TRITONPROOF_TEST_POPLAR_PYTHON"), marks=pytest.mark.poplar_python, id="3.8"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "python", [pytest.param(sys.executable, id="own"), OLD_PYTHON], indirect=True
)
def test_compiled_model_is_served_and_matches_torch(workshop, root, python, server):
    options = {"format": "popef", "precision": "fp16", "poplar_python": python, "server": server}
    report = tritonproof.check(workshop.model(), name="qa", **options, **SMALL)
    assert report.verdict == "pass", str(report)
    facts = compiled(root / "qa/1")
    assert [ipu for _, ipu in facts["blocks"]] == [0, 0, 1, 1, 1, 1]
    assert facts["signature"] == [["torch.int32", 4, 48]] * 3
    assert "model.bert.embeddings.word_embeddings.parts.3.weight" in facts["weights"]
    assert not [name for name in facts["weights"] if ".query." in name]
    assert facts["marks"] == ["__outline.layer", "checkpoint", "checkpoint", "checkpoint"]
    assert "offline" not in facts["options"]


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.syspath_prepend(STAND_INS)
    from tritonproof.runners.poplar import worker

    return worker


def job_of(layers, **changes):
    """What the exporter sends for the tiny question-answering model."""
    inputs = [{"name": n, "shape": [8], "type": "int32"} for n in ("input_ids", "attention_mask")]
    return {
        "format_version": 2,
        "auto_class": "AutoModelForQuestionAnswering",
        "precision": "fp32",
        "inputs": inputs,
        "outputs": ["start_logits", "end_logits"],
        "rows": 4,
        "stack": None,
        "layers": layers,
        "reserved_ipus": 4,
        "device_iterations": 4,
        "replication": 1,
        "embedding_serialization": 1,
        "memory_proportions": [],
        "partials": "fp32",
        "ipu_version": 2,
    } | changes


@pytest.mark.parametrize(
    ("architecture", "overrides", "version", "fused"),
    [
        ("bert", {}, 2, True),
        ("roberta", {}, 2, True),
        ("distilbert", {}, 2, False),
        ("bert", {"is_decoder": True}, 2, False),
        # What an earlier release compiled must still get the weights that it was compiled with.
        ("bert", {}, 1, False),
    ],
)
def test_attention_is_fused_only_where_it_computes_the_same(
    workshop, worker, architecture, overrides, version, fused
):
    from transformers import AutoModelForQuestionAnswering

    plain = AutoModelForQuestionAnswering.from_pretrained(workshop.model(architecture), **overrides)
    plain.save_pretrained("weights")
    adapted = worker.load_model(job_of([4], format_version=version), "weights")
    assert any(isinstance(m, worker.FusedSelfAttention) for m in adapted.modules()) == fused
    ids = torch.arange(5, 21).reshape(2, 8)
    mask = torch.tensor([[1] * 8, [1] * 3 + [0] * 5])
    torch.testing.assert_close(adapted(ids, mask)[0], plain(ids, mask).start_logits)


@pytest.mark.parametrize(
    ("layers", "machine", "version", "offline"),
    [
        ([1, 2, 1], {}, 2, False),
        ([1, 1, 1, 1], {}, 2, False),
        ([1, 1, 1, 1], {}, 21, True),
        ([1, 1, 1, 1], {"STAND_IN_IPUS": "2"}, 2, True),
        ([1, 1, 1, 1], {"STAND_IN_FREE_IPUS": "0"}, 2, True),
    ],
)
def test_executable_fits_a_device_and_is_compiled_on_one_that_is_free(
    workshop, worker, monkeypatch, layers, machine, version, offline
):
    for name, value in (machine | {"STAND_IN_SAVES_NO_GRAPH": "1"}).items():
        monkeypatch.setenv(name, value)
    job = job_of(layers, ipu_version=version)
    worker.Worker().compile(job, workshop.model(), "executable.popef", "cache")
    facts = compiled(Path())
    assert (facts["ipus"], "offline" in facts["options"]) == (4, offline)


def test_three_stages_do_not_fall_back_to_an_offline_target(workshop, worker, monkeypatch):
    monkeypatch.setenv("STAND_IN_FREE_IPUS", "0")
    with pytest.raises(OSError, match="Free the IPUs"):
        worker.Worker().compile(job_of([1, 2, 1]), workshop.model(), "executable.popef", "cache")


@pytest.mark.slow
def test_three_stages_are_refused_with_no_ipus_and_rounded_up_on_them(
    workshop, root, python, monkeypatch, cli
):
    words = ["export", workshop.model(), "--name", "qa", "--format", "popef", "--stages", "3"]
    assert "reserves 4 IPUs" in cli(*words, "--dry-run").out
    monkeypatch.setenv("STAND_IN_IPUS", "0")
    result = cli(*words, "--poplar-python", python)
    assert (result.code, "Plan for 2 or 4 IPUs" in result.err, root.exists()) == (2, True, False)
    monkeypatch.setenv("STAND_IN_IPUS", "4")
    assert cli(*words, "--poplar-python", python).code == 0
    assert compiled(root / "qa/1")["ipus"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "python", [pytest.param(sys.executable, id="own"), OLD_PYTHON], indirect=True
)
def test_poptorch_reference_sees_a_wrong_name_map(workshop, root, python, server, monkeypatch):
    tritonproof.export(workshop.model(), name="qa", format="popef", poplar_python=python, **SMALL)
    options = {"reference_runtime": "poptorch", "poplar_python": python, "server": server}
    report = tritonproof.validate("qa", **options)
    assert (report.verdict, report.reference["device"]) == ("pass", "ipu"), str(report)

    path = root / "qa/1/name_map.json"
    path.write_text(
        path.read_text()
        .replace('"output_0"', "X")
        .replace('"output_1"', '"output_0"')
        .replace("X", '"output_1"')
    )
    assert "start_logits and end_logits are swapped" in str(tritonproof.validate("qa", **options))
    monkeypatch.setenv("STAND_IN_IPUS", "0")
    with pytest.raises(tritonproof.EnvironmentProblem, match="no IPU"):
        tritonproof.validate("qa", **options)


@pytest.mark.parametrize("python", [OLD_PYTHON], indirect=True)
def test_old_transformers_reads_the_weights_of_a_vit(workshop, python, server):
    options = {"format": "popef", "poplar_python": python, "server": server, "stages": 2}
    tritonproof.check(workshop.tiny("vit"), **options).assert_passed()


@pytest.mark.big
def test_reference_case_gives_graphcores_config_and_name_map(root, python, monkeypatch):
    monkeypatch.setenv("STAND_IN_SAVES_NO_GRAPH", "1")
    result = tritonproof.export(EXAMPLE, format="popef", poplar_python=python)

    def tensors(side, count, kind):
        return [{"name": f"{side}_{n}", "data_type": kind, "dims": ["384"]} for n in range(count)]

    assert ModelFolder(root, result.name).config() == {
        "name": result.name,
        "backend": "poplar",
        "max_batch_size": 32,
        "version_policy": {"specific": {"versions": ["1"]}},
        "input": tensors("input", 3, "TYPE_INT32"),
        "output": tensors("output", 2, "TYPE_FP16"),
        "instance_group": [{"count": 1, "kind": "KIND_CPU"}],
        "parameters": {
            "synchronous_execution": {"string_value": "1"},
            "timeout_ns": {"string_value": "500000"},
        },
    }
    assert json.loads((result.path / "name_map.json").read_text()) == {
        "input": "input_0",
        "input/1": "input_1",
        "input/2": "input_2",
        "output_0/Reshape:0": "output_0",
        "output_1/Reshape:0": "output_1",
    }
    ipus = [ipu for _, ipu in compiled(result.path)["blocks"][1:-1]]
    assert [ipus.count(ipu) for ipu in range(8)] == [2, 3, 3, 3, 3, 3, 3, 4]


def test_serialised_embedding_equals_the_plain_one_for_every_id(worker):
    table, ids = torch.nn.Embedding(30522, 8), torch.arange(30522).reshape(6, -1)
    for factor in (2, 3, 6):
        assert torch.equal(worker.SerialisedEmbedding(table, factor)(ids), table(ids))


@pytest.mark.parametrize(
    ("flags", "message"),
    [((), "none is enabled"), (("--poplar-python", sys.executable), "No module named 'poptorch'")],
)
def test_without_the_sdk_nothing_is_written(cli, root, monkeypatch, flags, message):
    monkeypatch.delenv("POPLAR_SDK_ENABLED", raising=False)
    result = cli("export", "no/such-model", "--format", "popef", *flags)
    assert (result.code, message in result.err, root.exists()) == (3, True, False)


def test_old_triton_gets_the_sdks_backend_and_only_flags_that_it_has(tmp_path, root):
    from tritonproof.serving import binary
    from tritonproof.serving.launch import Launch, Ports
    from tritonproof.spec import ServerSpec

    sdk = tmp_path / "sdk"
    (sdk / "poplar-ubuntu_20_04/lib").mkdir(parents=True)
    (sdk / "libtriton_poplar.so").touch()
    usage = script(tmp_path / "usage", {}, "echo", "--id --grpc-port --backend-config")
    launcher = binary.launcher(ServerSpec(binary=usage, poplar_sdk=sdk))
    root.mkdir()
    words = launcher.command(Launch(root, Ports(1, 2), tmp_path / "run", ())).words
    assert [word.partition("=")[0] for word in words[1:]] == [
        "--backend-directory",
        "--model-repository",
        "--grpc-port",
        "--backend-config",
    ]
    assert not launcher.has_http(root)
    assert (tmp_path / "run/backends/poplar/lib").resolve() == sdk / "poplar-ubuntu_20_04/lib"


@pytest.mark.ipu
@pytest.mark.parametrize("runtime", ["torch", "poptorch"])
def test_real_sdk_compiles_and_its_triton_serves(workshop, runtime):
    options = {"format": "popef", "precision": "fp16", "server": {"launcher": "binary"}}
    tritonproof.check(
        workshop.model(), reference_runtime=runtime, **options, **SMALL
    ).assert_passed()
