"""Read what a transformers model takes from its structure, which needs no weights."""

import inspect
from typing import Any

_UNSTATED_LENGTH = 512


def takes_input(skeleton: Any, name: str) -> bool:
    """Return whether the model's `forward` has a parameter called `name`."""
    return name in inspect.signature(skeleton.forward).parameters


def usable_length(skeleton: Any) -> int:
    """Return how many tokens the model can take.

    RoBERTa's positions start after its padding index, so 514 of them hold 512 tokens.
    """
    positions = getattr(skeleton.config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return _UNSTATED_LENGTH
    for name, module in skeleton.named_modules():
        if (
            name.endswith("position_embeddings")
            and getattr(module, "padding_idx", None) is not None
        ):
            return int(positions - module.padding_idx - 1)
    return int(positions)


def reads_last_token(skeleton: Any) -> bool:
    """Say whether it is a causal model with a classifier's head, which is always `score`."""
    return hasattr(skeleton, "score")
