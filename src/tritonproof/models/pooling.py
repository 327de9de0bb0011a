"""Run the steps that follow a sentence-transformers model's encoder, as one torch module."""

from collections.abc import Callable
from typing import Any

import torch

from tritonproof.models.library_errors import loading
from tritonproof.models.sentence_files import SentenceConfig, VectorStep

HIDDEN = "last_hidden_state"
EMBEDDING = "sentence_embedding"

# This is below any hidden state, and still fits in fp16.
_VERY_LOW = -6e4


def _at(hidden: Any, positions: Any) -> Any:
    return hidden.gather(1, positions[:, None, None].expand(-1, 1, hidden.shape[2]))[:, 0]


def _weighted_mean(hidden: Any, weights: Any) -> Any:
    # Dividing first keeps a long row's sum inside fp16.
    shares = weights.float() / weights.float().sum(1, keepdim=True).clamp(min=1e-9)
    return (hidden * shares[..., None].to(hidden.dtype)).sum(1)


def _count(hidden: Any, ranks: Any) -> Any:
    return (ranks > 0).sum(1, keepdim=True).to(hidden.dtype)


# Each takes the hidden states and `ranks`: a token's place in its text, counted from 1, or 0 for a
# token that is left out.
_POOLERS: dict[str, Callable[[Any, Any], Any]] = {
    "cls": lambda hidden, ranks: _at(hidden, ranks.clamp(max=1).argmax(1)),
    "max": lambda hidden, ranks: hidden.masked_fill(ranks[..., None] == 0, _VERY_LOW).amax(1),
    "mean": lambda hidden, ranks: _weighted_mean(hidden, ranks > 0),
    "mean_sqrt_len_tokens": lambda hidden, ranks: (
        _weighted_mean(hidden, ranks > 0) * _count(hidden, ranks).sqrt()
    ),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda hidden, ranks: _at(hidden, ranks.argmax(1)),
}


class _Normalize(torch.nn.Module):  # type: ignore[misc]
    def forward(self, values: Any) -> Any:
        return torch.nn.functional.normalize(
            values.to(torch.promote_types(values.dtype, torch.float32)), dim=1
        ).to(values.dtype)


class _Dense(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = torch.nn.Linear(*sizes, bias=config.get("bias", True))
        activation = config.get("activation_function", "Tanh").rpartition(".")[2]
        self.activation_function = getattr(torch.nn, activation)()
        self.residual = None
        if config.get("use_residual"):
            same_size = sizes[0] == sizes[1]
            self.residual = (
                torch.nn.Identity() if same_size else torch.nn.Linear(*sizes, bias=False)
            )

    def forward(self, values: Any) -> Any:
        result = self.activation_function(self.linear(values))
        return result if self.residual is None else result + self.residual(values)


def _build_step(step: VectorStep) -> Any:
    from transformers.modeling_utils import load_state_dict

    if step.weights is None:
        return _Normalize() if step.kind == "Normalize" else torch.nn.Identity()
    with loading("the weights", str(step.weights.parent)):
        if step.kind == "Dense":
            module = _Dense(step.config)
        else:
            module = torch.nn.Sequential()
            module.add_module("norm", torch.nn.LayerNorm(step.config["dimension"]))
        module.load_state_dict(load_state_dict(str(step.weights)))
    return module.eval()


class SentenceEncoder(torch.nn.Module):  # type: ignore[misc]
    """An encoder followed by its pooling and its later steps, from token ids to one vector.

    The first `skipped_tokens` tokens of each row, which are its prompt, are not pooled.
    """

    def __init__(self, encoder: Any, config: SentenceConfig, skipped_tokens: int = 0) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = torch.nn.Sequential(*map(_build_step, config.steps))
        self._config = config
        self._skipped_tokens = skipped_tokens

    def forward(self, **inputs: Any) -> dict[str, Any]:
        """Return the encoder's hidden states and the sentence embedding."""
        hidden = self.encoder(**inputs)[HIDDEN]
        return {HIDDEN: hidden, EMBEDDING: self._embed(hidden, inputs["attention_mask"])}

    def embed_arrays(self, hidden: Any, mask: Any) -> Any:
        """Return the embedding of hidden states in NumPy, which another encoder has made."""
        with torch.inference_mode():
            return self._embed(torch.tensor(hidden).float(), torch.tensor(mask).long()).numpy()

    def _embed(self, hidden: Any, mask: Any) -> Any:
        positions = torch.arange(1, mask.shape[1] + 1, device=mask.device)
        ranks = mask * (positions - mask.argmax(1, keepdim=True))
        pooled = [self._pool(mode, hidden, ranks) for mode in self._config.modes]
        embedding = self.head(torch.cat(pooled, dim=1))
        return embedding[:, : self._config.truncate_dim] if self._config.truncate_dim else embedding

    def _pool(self, mode: str, hidden: Any, ranks: Any) -> Any:
        if not self._skipped_tokens:
            return _POOLERS[mode](hidden, ranks)
        kept = ranks * (ranks > self._skipped_tokens)
        # A row that is all prompt gives its first token for "cls", and zeros otherwise.
        all_prompt = kept.sum(1, keepdim=True) == 0
        fallback = _POOLERS[mode](hidden, ranks) if mode == "cls" else 0
        return torch.where(all_prompt, fallback, _POOLERS[mode](hidden, kept))
