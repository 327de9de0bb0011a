"""A sentence-transformers model's own steps after the encoder: pooling, dense, normalise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tritonproof.errors import InputError
from tritonproof.files import sha256_of
from tritonproof.models.checkpoint import Checkpoint

HIDDEN, EMBEDDING = "last_hidden_state", "sentence_embedding"


def _at(hidden: Any, positions: Any) -> Any:
    return hidden.gather(1, positions[:, None, None].expand(-1, 1, hidden.shape[2]))[:, 0]


def _weighted_mean(hidden: Any, weights: Any) -> Any:
    # Dividing first keeps a long row's sum inside fp16.
    shares = weights.float() / weights.float().sum(1, keepdim=True).clamp(min=1e-9)
    return (hidden * shares[..., None].to(hidden.dtype)).sum(1)


def _places(mask: Any) -> Any:
    return mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)


# In the order in which several are joined, with the flag that older configs have for each.
_MODES: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "cls": ("cls_token", lambda hidden, mask: _at(hidden, mask.argmax(1))),
    "max": ("max_tokens", lambda h, mask: h.masked_fill(mask[..., None] == 0, -6e4).amax(1)),
    "mean": ("mean_tokens", _weighted_mean),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda h, mask: _weighted_mean(h, mask) * mask.sum(1, keepdim=True).to(h.dtype).sqrt(),
    ),
    "weightedmean": ("weightedmean_tokens", lambda h, mask: _weighted_mean(h, _places(mask))),
    "lasttoken": ("lasttoken", lambda hidden, mask: _at(hidden, _places(mask).argmax(1))),
}


@dataclass(frozen=True)
class PoolingConfig:
    modes: tuple[str, ...]
    # The kind of each later step, its config, and its weights.
    steps: tuple[tuple[str, Any, Any], ...]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "PoolingConfig":
        """Without a modules.json it is the mean, as it is for sentence-transformers."""
        modes, steps = ["mean"], []
        for module in checkpoint.json_file("modules.json") or ():
            kind, folder = module["type"].rpartition(".")[2], module["path"]
            if kind == "Pooling":
                config = checkpoint.json_file(f"{folder}/config.json") or {}
                flagged = [
                    m for m, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")
                ]
                named = config.get("pooling_mode") or flagged
                modes = [named] if isinstance(named, str) else named
            elif kind == "Dense":
                weights = checkpoint.file(f"{folder}/model.safetensors")
                steps.append((kind, checkpoint.json_file(f"{folder}/config.json"), weights))
            elif kind != "Transformer":
                steps.append((kind, None, None))
        lacking = [kind for kind, *parts in steps if kind != "Normalize" and not all(parts)]
        if unknown := [*lacking, *(mode for mode in modes or ["none"] if mode not in _MODES)]:
            raise InputError(
                f"Cannot rebuild the sentence-transformers step '{unknown[0]}' of "
                f"{checkpoint.label}. Save the model again, or check it as a torch module."
            )
        return cls(tuple(modes), tuple(steps))

    @property
    def facts(self) -> object:
        return [
            self.modes,
            [(k, config, path and sha256_of(path)) for k, config, path in self.steps],
        ]


class _Normalise(torch.nn.Module):  # type: ignore[misc]
    def forward(self, values: Any) -> Any:
        return torch.nn.functional.normalize(
            values.to(torch.promote_types(values.dtype, torch.float32)), dim=1
        ).to(values.dtype)


def _dense(config: Any, weights: Any) -> Any:
    from safetensors.torch import load_file

    linear = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
    linear.load_state_dict({k.removeprefix("linear."): v for k, v in load_file(weights).items()})
    activation = getattr(torch.nn, config["activation_function"].rpartition(".")[2])
    return torch.nn.Sequential(linear, activation())


class SentenceEncoder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, encoder: Any, pooling: PoolingConfig) -> None:
        super().__init__()
        self.encoder = encoder
        self.modes = pooling.modes
        steps = (
            _dense(*parts) if kind == "Dense" else _Normalise() for kind, *parts in pooling.steps
        )
        self.head = torch.nn.Sequential(*steps)

    def forward(self, **inputs: Any) -> dict[str, Any]:
        hidden = self.encoder(**inputs)[HIDDEN]
        pooled = [_MODES[mode][1](hidden, inputs["attention_mask"]) for mode in self.modes]
        return {HIDDEN: hidden, EMBEDDING: self.head(torch.cat(pooled, dim=1))}
