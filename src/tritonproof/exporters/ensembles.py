"""Derive the config of an ensemble whose steps are the stages of one of our exports."""

from collections.abc import Mapping, Sequence

from tritonproof.model_repository import config as configs
from tritonproof.tensors import Signature

# Of `triton_config`, these describe an ensemble itself, and the rest its stages.
OF_THE_ENSEMBLE = ("input", "output", "response_cache")


def ensemble_config(
    name: str,
    signature: Signature,
    stages: Sequence[configs.Config],
    overrides: configs.Config,
    inner_names: Mapping[str, str],
) -> configs.Config:
    """Chain the stages by the names of their tensors.

    `inner_names` renames tensors that pass between two stages, but not the last stage's outputs.
    """
    steps = [
        {
            "model_name": stage["name"],
            "model_version": 1,
            "input_map": _mapped(stage["input"], inner_names),
            "output_map": _mapped(stage["output"], {} if stage is stages[-1] else inner_names),
        }
        for stage in stages
    ]
    own = {k: v for k, v in overrides.items() if k in (*OF_THE_ENSEMBLE, "max_batch_size")}
    own |= {"ensemble_scheduling": {"step": steps}, "instance_group": None}
    return configs.derive(name, {"platform": "ensemble"}, signature, own)


def _mapped(tensors: Sequence[configs.Config], names: Mapping[str, str]) -> dict[str, str]:
    return {tensor["name"]: names.get(tensor["name"], tensor["name"]) for tensor in tensors}
