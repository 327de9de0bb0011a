"""Derive the config of a model that Triton's `onnxruntime` backend serves."""

from copy import deepcopy

from tritonproof.model_repository import config as configs
from tritonproof.model_repository.releases import DEFAULT_RELEASE
from tritonproof.spec import Spec
from tritonproof.tensors import Signature

# Unless told otherwise, ONNX Runtime rounds the factors of fp32 products to TF32 on Ampere and
# later GPUs. An int8 graph has such products too, in its attention.
USE_TF32 = {"fp32": "0", "int8": "0", "tf32": "1"}
# On a GPU, the backend of an earlier container refuses the `cuda` accelerator as unknown.
_FIRST_WITH_CUDA_OPTIONS = "24.06"


def onnx_config(
    spec: Spec,
    precision: str,
    name: str,
    signature: Signature,
    overrides: configs.Config,
    device: str | None = None,
) -> configs.Config:
    """Return a config that asks a GPU for the arithmetic that `precision` names.

    `device` places the model, unless `overrides` has an instance group of its own.
    """
    base = {"backend": "onnxruntime"} | _placed_on(device)
    config = configs.derive(name, base, signature, overrides)
    kinds = {group.get("kind") for group in config.get("instance_group", [])}
    release = (spec.triton_release or DEFAULT_RELEASE).removeprefix("r")
    removed = overrides.get("optimization", {}) is None
    if removed or kinds == {"KIND_CPU"} or release < _FIRST_WITH_CUDA_OPTIONS:
        return config
    return _with_tf32(config, USE_TF32[precision]) if precision in USE_TF32 else config


def _placed_on(device: str | None) -> configs.Config:
    """Return the config's instance group for `cpu` or `cuda:N`, or nothing for no device."""
    if device is None:
        return {}
    gpus = {"kind": "KIND_GPU", "gpus": [int(device.partition(":")[2] or 0)]}
    return {"instance_group": [{"count": 1} | ({"kind": "KIND_CPU"} if device == "cpu" else gpus)]}


def _with_tf32(config: configs.Config, setting: str) -> configs.Config:
    """Add the setting to the user's own accelerators, unless they have chosen one."""
    config = deepcopy(config)
    kinds = config.setdefault("optimization", {}).setdefault("execution_accelerators", {})
    accelerators = kinds.setdefault("gpu_execution_accelerator", [])
    if not any(each.get("name") == "cuda" for each in accelerators):
        accelerators.append({"name": "cuda"})
    cuda = next(each for each in accelerators if each.get("name") == "cuda")
    cuda.setdefault("parameters", {}).setdefault("use_tf32", setting)
    return config
