"""Find a PEFT adapter, such as LoRA, beside a model's weights, and merge it into them."""

import json
import warnings
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError, first_line
from tritonproof.files import sha256_of
from tritonproof.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, HOW_TO_MERGE, ModelFiles

# The ending of the architecture that each of peft's task types puts on a base model.
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
# peft puts this before the model's own name for each weight.
_KEY_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Adapter:
    """The files of an adapter that was saved in the same folder as its base model."""

    config_path: Path
    weights_path: Path
    config: dict[str, Any]

    @classmethod
    def find(cls, files: ModelFiles) -> "Adapter | None":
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
        try:
            config = dict(json.loads(config_path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{config_path} is damaged. Save the adapter again.") from error
        return cls(config_path, weights_path, config)

    @property
    def head(self) -> str | None:
        """The ending of the architecture that the adapter was trained as, if it adds a head."""
        return _HEADS.get(str(self.config.get("task_type")))

    @property
    def facts(self) -> list[str]:
        """Everything about the adapter that decides the merged weights."""
        return [sha256_of(self.config_path), sha256_of(self.weights_path), version("peft")]

    def weight_names(self) -> set[str]:
        """Return the model's names for the weights in the adapter, such as a trained head's."""
        from peft import load_peft_weights

        weights = load_peft_weights(str(self.weights_path.parent), device="cpu")
        return {name.removeprefix(_KEY_PREFIX) for name in weights}

    def merge_into(self, model: Any) -> Any:
        """Return `model` with the adapter in its weights. Every adapter weight must fit."""
        from peft import PeftModel

        folder = self.config_path.parent
        try:
            with warnings.catch_warnings(action="ignore"):
                adapted = PeftModel.from_pretrained(
                    model, str(folder), torch_device="cpu", strict_adapter_check="error"
                )
        except Exception as error:  # Each kind of adapter has errors of its own.
            cause = " ".join(str(error).split())[:240].rstrip(".")
            raise InputError(
                f"The adapter in {folder} does not fit the weights beside it: {cause}. Give the "
                "--task that it was trained for, and any 'num_labels' under 'config_overrides'. "
                f"Or merge it yourself: {HOW_TO_MERGE}."
            ) from error
        return merged(adapted, f"The adapter in {folder}")


def is_adapted(module: Any) -> bool:
    """Return whether `module` is peft's wrapper around a model, without importing peft."""
    return any(base.__name__ == "PeftModel" for base in type(module).__mro__)


def merged(adapted: Any, label: str) -> Any:
    """Return the plain transformers model that computes what the PeftModel `adapted` does."""
    config = adapted.active_peft_config
    try:
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise ValueError("it adds virtual tokens")
        if getattr(config, "layer_replication", None):
            raise ValueError("it adds layers")
        _untie_adapted_weights(adapted)
        with warnings.catch_warnings(action="ignore"):
            return adapted.merge_and_unload(safe_merge=True)
    except Exception as error:  # Each kind of adapter has errors of its own.
        raise InputError(
            f"{label} cannot be merged into the model's weights: {first_line(error)}. "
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
