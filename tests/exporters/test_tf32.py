"""What an export asks of a GPU's arithmetic. No GPU takes part."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest

import tritonproof
from tritonproof.exporters.onnx_config import onnx_config
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.spec import Spec
from tritonproof.tensors import Signature


def uses_tf32(config, release="24.12"):
    """Stand in for a GPU instance of the native backend, and say whether it would use TF32.

    It follows `ModelState::LoadModel` in triton-inference-server/onnxruntime_backend, which passes
    the `cuda` accelerator's parameters on from r24.06 and refuses that name in r24.05. The default
    is that of `CUDAExecutionProviderInfo` in microsoft/onnxruntime.
    """
    options = {"use_tf32": "1"}
    kinds = config.get("optimization", {}).get("execution_accelerators", {})
    for accelerator in kinds.get("gpu_execution_accelerator", []):
        if accelerator["name"] == "cuda" and release >= "24.06":
            options |= accelerator.get("parameters", {})
        elif accelerator["name"] != "tensorrt":
            raise ValueError(f"{accelerator['name']} is an unknown accelerator")
    return options["use_tf32"] == "1"


def on_gpu(*accelerators):
    kinds = {"gpu_execution_accelerator": list(accelerators)}
    return {"optimization": {"execution_accelerators": kinds}}


def derived(precision="fp32", overrides=None, release=None, device=None):
    spec = Spec(triton_release=release)
    config = onnx_config(spec, precision, "m", Signature((), ()), overrides or {}, device)
    return configs.parse(configs.render(config))


@pytest.mark.parametrize(
    ("precision", "overrides", "expected"),
    [
        ("fp32", {}, False),
        ("int8", {}, False),
        ("tf32", {}, True),
        ("fp32", {"optimization": {"graph": {"level": 1}}}, False),
        ("fp32", on_gpu({"name": "cuda", "parameters": {"gpu_mem_limit": "9"}}), False),
        ("fp32", on_gpu({"name": "cuda", "parameters": {"use_tf32": "1"}}), True),
        ("fp32", {"optimization": None}, True),
    ],
)
def test_gpu_uses_tf32_only_when_asked(precision, overrides, expected):
    assert uses_tf32(derived(precision, overrides, device="cuda:1")) == expected


def test_users_own_accelerators_are_kept():
    own = [{"name": "tensorrt"}, {"name": "cuda", "parameters": {"gpu_mem_limit": "9"}}]
    both = {"name": "cuda", "parameters": {"gpu_mem_limit": "9", "use_tf32": "0"}}
    assert derived(overrides=on_gpu(*own))["optimization"] == on_gpu(own[0], both)["optimization"]


def test_option_is_left_out_where_it_would_be_refused_or_mean_nothing():
    assert not uses_tf32(derived(release="r24.06-py3"), "24.06")
    assert uses_tf32(derived(release="24.05"), "24.05")
    assert "optimization" not in derived(device="cpu") | derived("fp16")


@pytest.mark.slow
def test_exports_stages_and_copied_files_all_ask_for_true_fp32(workshop, root):
    staged = ModelFolder(workshop.repository(stages="0,2,2"), "qa")
    assert "optimization" not in staged.config()
    file = workshop.repository() / "qa/1/model.onnx"
    tritonproof.export(file, name="copy", reference=workshop.model())
    folders = [
        ModelFolder(workshop.repository(), "qa"),
        ModelFolder(root, "copy"),
        *staged.stages(),
    ]
    assert [uses_tf32(folder.config()) for folder in folders] == [False] * 5


def test_version_from_before_the_option_is_intact_and_its_files_are_reused(workshop, exported, cli):
    folder = ModelFolder(exported, "qa")
    old = configs.render({k: v for k, v in folder.config().items() if k != "optimization"})
    (folder.path / "config.pbtxt").write_text(old)
    manifest = folder.path / "1/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"config": old}))
    assert cli("repo", "verify").code == 0
    result = tritonproof.export(workshop.model(), name="qa")
    assert (result.version, result.reused, uses_tf32(folder.config())) == (2, True, False)


@pytest.mark.slow
def test_check_takes_tf32_and_later_validations_judge_by_it(workshop, root, cli):
    assert cli("check", workshop.model(), "--name", "qa", "--precision", "tf32").code == 0
    assert uses_tf32(ModelFolder(root, "qa").config())
    assert "tf32" in tritonproof.validate("qa").tolerances["start_logits"]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize(("options", "expected"), [({}, 0), ({"precision": "tf32"}, 1)])
def test_decode_loop_gives_the_setting_to_the_cuda_provider(
    workshop, monkeypatch, options, expected
):
    import onnxruntime

    folder = ModelFolder(workshop.export_of("gpt2", **options), "m")
    given = []
    real = onnxruntime.InferenceSession

    def session(path, settings, providers):
        given.append(providers[0])
        return real(path, settings, providers=providers[1:])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", SimpleNamespace())
    from tritonproof.decoding import backend

    monkeypatch.setattr(backend, "__file__", folder.version_path(1) / "decoding/backend.py")
    config = folder.config()
    config["parameters"]["devices"]["string_value"] = "cuda:1"
    backend.TritonPythonModel().initialize({"model_config": json.dumps(config)})
    assert given == [("CUDAExecutionProvider", {"device_id": 1, "use_tf32": expected})]


@pytest.mark.slow
def test_generating_model_passes_as_tf32(workshop, root):
    shutil.copytree(workshop.export_of("gpt2", precision="tf32"), root)
    tritonproof.validate("m").assert_passed()
