"""Make Longformer traceable, and let it take probes.

Its own code cuts a row into overlapping chunks, and counts its global tokens. A trace freezes both
numbers. Dense attention under a mask gives the same values, at a cost that grows with the square of
the length.
"""

from functools import partial
from typing import Any

_ANSWERING = "LongformerForQuestionAnswering"


def use_dense_windows(module: Any) -> bool:
    """Change each Longformer encoder in the module in place, and say whether there was one."""
    models = [each for each in module.modules() if type(each).__name__ == "LongformerModel"]
    for model in models:
        model._pad_to_window_size = _unpadded
        model.encoder.forward = partial(_encode, model.encoder)
    for model in module.modules():
        if type(model).__name__ == _ANSWERING:
            model.register_forward_pre_hook(_mark_question, with_kwargs=True, prepend=True)
    return bool(models)


def take_any_row(model: Any) -> None:
    """Let a model that answers questions take rows that lack its three separators."""

    def where_needed(model: Any, arguments: Any, named: dict[str, Any]) -> Any:
        if "input_ids" not in named or named.get("global_attention_mask") is not None:
            return None
        is_usual = ((named["input_ids"] == model.config.sep_token_id).sum(dim=1) == 3).all()
        return None if is_usual else _mark_question(model, arguments, named)

    if type(model).__name__ == _ANSWERING:
        model.register_forward_pre_hook(where_needed, with_kwargs=True)


def _mark_question(model: Any, arguments: Any, named: dict[str, Any]) -> Any:
    """Give global attention to the tokens before the first separator, as the model itself would."""
    is_separator = (named["input_ids"] == model.config.sep_token_id).long()
    in_question = (is_separator.cumsum(dim=1) == 0) & (is_separator.sum(dim=1, keepdim=True) > 0)
    return arguments, named | {"global_attention_mask": in_question.long()}


def _unpadded(pad_token_id: int, **tensors: Any) -> tuple[Any, ...]:
    names = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds")
    return (0, *(tensors[name] for name in names))


def _encode(encoder: Any, hidden: Any, attention_mask: Any, **_: Any) -> Any:
    """The mask is negative for padding, 0 for a local token, and positive for a global one."""
    from transformers.models.longformer.modeling_longformer import LongformerBaseModelOutput

    for layer in encoder.layer:
        attended = _attend(layer.attention.self, hidden, attention_mask)
        hidden = layer.ff_chunk(layer.attention.output(attended, hidden))
    return LongformerBaseModelOutput(last_hidden_state=hidden)


def _attend(attention: Any, hidden: Any, mask: Any) -> Any:
    import torch

    def attended(projections: tuple[Any, ...], visible: Any) -> Any:
        split = (attention.num_heads, attention.head_dim)
        query, key, value = (p(hidden).unflatten(2, split).transpose(1, 2) for p in projections)
        scores = (query / attention.head_dim**0.5) @ key.transpose(2, 3)
        scores = scores.masked_fill(~visible[:, None], torch.finfo(scores.dtype).min)
        return (scores.softmax(dim=3) @ value).transpose(1, 2).flatten(2)

    places = torch.arange(hidden.shape[1], device=hidden.device)
    is_near = (places[:, None] - places).abs() <= attention.one_sided_attn_window_size
    is_real, is_global = (mask >= 0)[:, None], (mask > 0)[:, None]
    local = attended(
        (attention.query, attention.key, attention.value), is_real & (is_near | is_global)
    )
    whole = attended(
        (attention.query_global, attention.key_global, attention.value_global), is_real
    )
    return torch.where(is_global.transpose(1, 2), whole, local * is_real.transpose(1, 2))
