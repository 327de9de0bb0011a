"""Find a PEFT adapter such as LoRA, and apply it to a model: as it was trained, or merged."""

import copy
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError, first_line
from tritonproof.files import sha256_of
from tritonproof.models.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    HOW_TO_MERGE,
    CheckpointFiles,
    read_adapter_config,
)
from tritonproof.models.library_errors import loading

# The ending of the architecture that each of peft's task types puts on a base model.
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
}
# peft puts this before the model's own name for each weight.
_KEY_PREFIX = "base_model.model."
_LAST_LAYERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
# Under this attribute, a model with unmerged layers keeps the PeftModel that can merge them.
_WRAPPER = "_peft_wrapper"


@dataclass(frozen=True)
class Adapter:
    """The files of an adapter, which may lie beside its base model's or alone."""

    config_path: Path
    weights_path: Path
    config: dict[str, Any]

    @classmethod
    def find(cls, files: CheckpointFiles) -> "Adapter | None":
        """Return the model's adapter, or None if it has none. Half an adapter is refused."""
        if files.config.name != "config.json":
            return None
        config_path = files.find(ADAPTER_CONFIG)
        if config_path is None and files.revision:
            return None
        weights_path = next(filter(None, map(files.find, ADAPTER_WEIGHTS)), None)
        if not (config_path or weights_path):
            return None
        if not (config_path and weights_path):
            missing = ADAPTER_WEIGHTS[0] if config_path else ADAPTER_CONFIG
            raise InputError(
                f"{files.location} holds part of an adapter: {missing} is missing. "
                "Save the adapter again, or remove it to use the base model."
            )
        return cls(config_path, weights_path, read_adapter_config(config_path))

    @property
    def head(self) -> str | None:
        """The ending of the architecture that the adapter was trained as, if it adds a head."""
        return _HEADS.get(str(self.config.get("task_type")))

    @property
    def facts(self) -> list[str]:
        """Everything about the adapter that decides the merged weights."""
        return [sha256_of(self.config_path), sha256_of(self.weights_path), version("peft")]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight in the adapter, such as a trained head's, by its name."""
        from peft import load_peft_weights

        with loading("the adapter", str(self.weights_path.parent)):
            weights = load_peft_weights(str(self.weights_path.parent), device="cpu")
        return {name.removeprefix(_KEY_PREFIX): tuple(each.shape) for name, each in weights.items()}

    @property
    def class_count(self) -> int | None:
        """The width of the classifier that the adapter trained, which no config of it states."""
        return next((self.shapes[name][0] for name in _LAST_LAYERS if name in self.shapes), None)

    def applied_to(self, model: Any) -> Any:
        """Return peft's wrapper of `model` with this adapter. Every adapter weight must fit."""
        from peft import PeftModel

        folder = self.config_path.parent
        try:
            with warnings.catch_warnings(action="ignore"):
                return PeftModel.from_pretrained(
                    model, str(folder), torch_device="cpu", strict_adapter_check="error"
                )
        except Exception as error:  # Each kind of adapter has errors of its own.
            cause = " ".join(str(error).split())[:240].rstrip(".")
            raise InputError(
                f"The adapter in {folder} does not fit the weights of its base: {cause}. Give the "
                "--task that it was trained for, and any 'num_labels' under 'config_overrides'. "
                f"Or merge it yourself: {HOW_TO_MERGE}."
            ) from error


def is_adapted(module: Any) -> bool:
    """Return whether `module` is peft's wrapper around a model, without importing peft."""
    return any(base.__name__ == "PeftModel" for base in type(module).__mro__)


def unwrapped(adapted: Any) -> Any:
    """Return the transformers model inside a PeftModel, with the adapter's layers unmerged."""
    model = adapted.get_base_model()
    # As a plain attribute it is no submodule, which would make the tree of modules a loop.
    vars(model)[_WRAPPER] = adapted
    return model


def merge_adapters(module: Any) -> Any:
    """Merge every adapter in `module` into its weights, in place, and return the module."""
    for model in list(module.modules()):
        if adapted := vars(model).pop(_WRAPPER, None):
            _merge(adapted)
    return module


def as_merged(module: Any) -> Any:
    """Return the module itself if it has no adapter, and else a merged copy."""
    has_adapter = any(_WRAPPER in vars(each) for each in module.modules())
    return merge_adapters(copy.deepcopy(module)) if has_adapter else module


def _merge(adapted: Any) -> None:
    config = adapted.active_peft_config
    try:
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise ValueError("it adds virtual tokens")
        if getattr(config, "layer_replication", None):
            raise ValueError("it adds layers")
        _untie_adapted_weights(adapted)
        with warnings.catch_warnings(action="ignore"):
            adapted.merge_and_unload(safe_merge=True)
    except Exception as error:  # Each kind of adapter has errors of its own.
        raise InputError(
            f"The adapter cannot be merged into the model's weights: {first_line(error)}. "
            "Check it as a torch module, from a factory that loads it with peft."
        ) from error


def _untie_adapted_weights(adapted: Any) -> None:
    """Copy each shared weight that has an adapter, so that merging changes only its own layer."""
    import torch
    from peft.tuners.tuners_utils import BaseTunerLayer

    uses = Counter(id(weight) for _, weight in adapted.named_parameters(remove_duplicate=False))
    for module in adapted.modules():
        if isinstance(module, BaseTunerLayer):
            layer = module.get_base_layer()
            if uses[id(getattr(layer, "weight", None))] > 1:
                layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
