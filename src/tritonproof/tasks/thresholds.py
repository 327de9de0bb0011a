"""Finds the input lengths at which a transformers model changes how it computes.

A graph that was traced on a short input keeps the behaviour that it saw there, and so does a
server that forgets a window. Such a fault shows only past a length that the model's config names,
so probes must reach both sides of each one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

# Each of these settings holds such a length, or one for each layer.
_LENGTHS = frozenset(
    {
        # Rotary embeddings that are scaled past the length of pre-training, and Llama 4's
        # attention temperature.
        "original_max_position_embeddings",
        "floor_scale",
        # Attention that sees only a window, a chunk, or its best keys.
        "sliding_window",
        "sliding_windows",
        "sliding_window_size",
        "window_size",
        "keep_window_size",
        "attention_window_size",
        "attention_chunk_size",
        "local_attn_chunk_length",
        "lsh_attn_chunk_length",
        "index_topk",
        # State-space layers that scan a chunk at a time.
        "chunk_size",
        "mamba_chunk_size",
        # Relative positions that are bucketed or clipped past a distance.
        "relative_attention_max_distance",
        "relative_max_distance",
        "max_relative_positions",
        "max_rel_pos",
    }
)
# Each of these is the width of a window around a token, which so sees half of it on either side.
_CENTRED_WINDOWS = frozenset({"local_attention", "attention_window", "position_buckets"})


def length_thresholds(config: Any) -> list[int]:
    """List the lengths in tokens past which the model computes differently, in ascending order.

    An input of exactly that length is still on the near side, or within a token of it. The list
    may hold lengths that the model does not accept, so callers apply their own limit.
    """
    return sorted({n for n in _thresholds(config.to_dict()) if n > 1})


def rope_switch(config: Any) -> int | None:
    """Return the length past which LongRoPE encodes every position anew, if the model uses it."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _thresholds(settings: Mapping[str, Any]) -> Iterator[int]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            # Windows over pixels or sound are not counted in tokens.
            if name not in ("vision_config", "audio_config"):
                yield from _thresholds(value)
        elif name in _LENGTHS:
            yield from _integers(value)
        elif name in _CENTRED_WINDOWS:
            for width in _integers(value):
                yield from (width // 2, width)
    yield from _derived(settings)


def _derived(settings: Mapping[str, Any]) -> Iterator[int]:
    """Yield the thresholds that follow from several settings together."""
    if settings.get("attention_type") == "block_sparse":
        # BigBird attends in full until there are more blocks than its sparse pattern would read.
        yield (5 + 2 * settings["num_random_blocks"]) * settings["block_size"]
    if "local_radius" in settings:
        yield settings["local_radius"] + 1
    if "dynamic" in str(settings.get("rope_parameters")):
        yield from _integers(settings.get("max_position_embeddings"))


def _integers(value: Any) -> list[int]:
    values = value if isinstance(value, list | tuple) else [value]
    return [v for v in values if isinstance(v, int)]
