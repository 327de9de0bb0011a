"""Quantises a language model in the plainest way that is in use, to show what so few bits cost."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tritonproof.core import precisions

# Engines give 4-bit weights a scale for each 128 at most.
_GROUP = 128
_LARGEST_FP8 = 448
_LEAST_STEP = 1e-30


def _int8(rows: Any) -> Any:
    step = (rows.abs().amax(-1, keepdim=True) / 127).clamp(min=_LEAST_STEP)
    return (rows / step).round() * step


def _fp8(rows: Any) -> Any:
    step = (rows.abs().amax(-1, keepdim=True) / _LARGEST_FP8).clamp(min=_LEAST_STEP)
    return (rows / step).to(torch.float8_e4m3fn).float() * step


def _int4(rows: Any) -> Any:
    rounded = []
    for group in rows.split(_GROUP, -1):
        low = group.amin(-1, keepdim=True)
        step = ((group.amax(-1, keepdim=True) - low) / 15).clamp(min=_LEAST_STEP)
        rounded.append(((group - low) / step).round() * step + low)
    return torch.cat(rounded, -1)


Rounder = Callable[[Any], Any]
# How each scheme rounds the weights, and the values that they are multiplied by.
SCHEMES: dict[str, tuple[Rounder, Rounder | None]] = {
    precisions.INT8_WEIGHTS: (_int8, None),
    precisions.INT8_PRODUCTS: (_int8, _int8),
    precisions.FP8_PRODUCTS: (_fp8, _fp8),
    precisions.INT4_WEIGHTS: (_int4, None),
}


def quantise(model: Any, scheme: str) -> None:
    """Round a transformers model in place. Its token table and its head keep 8 bits."""
    of_weights, of_values = SCHEMES[scheme]
    head = model.get_output_embeddings()
    for module in model.modules():
        is_table = module is head or isinstance(module, torch.nn.Embedding)
        matrices = [each for each in module.parameters(recurse=False) if each.ndim > 1]
        for weight in matrices:
            weight.data = (_int8 if is_table else of_weights)(weight.data.float()).to(weight.dtype)
        if of_values and matrices and not is_table:
            module.register_forward_pre_hook(partial(_round_input, of_values))


def _round_input(rounder: Rounder, _module: Any, arguments: tuple[Any, ...]) -> Any:
    if not (arguments and arguments[0].is_floating_point()):
        return arguments
    values, *others = arguments
    return (rounder(values.float()).to(values.dtype), *others)
