"""Keep some layers of a half-precision module in fp32."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree


def keep_in_fp32(module: Any, layers: Sequence[str]) -> Callable[[], None]:
    """Have those submodules take and give fp16, and compute in fp32. Return what undoes that.

    Raises KeyError for a name that the module lacks.
    """
    named = dict(module.named_modules())
    undo = ExitStack()
    for name in layers:
        if any(name.startswith(f"{outer}.") for outer in layers):
            continue
        for layer in _called(named[name]):
            layer.float()
            undo.callback(layer.half)
            undo.enter_context(layer.register_forward_pre_hook(_widened, with_kwargs=True))
            undo.enter_context(layer.register_forward_hook(_narrowed))
    return undo.close


def _called(module: Any) -> list[Any]:
    """A list of layers is never called itself."""
    if not isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
        return [module]
    return [layer for child in module.children() for layer in _called(child)]


def _widened(_layer: Any, arguments: Any, keywords: Any) -> Any:
    return _pytree.tree_map(partial(_cast, torch.float16, torch.float32), (arguments, keywords))


def _narrowed(_layer: Any, _arguments: Any, output: Any) -> Any:
    return _pytree.tree_map(partial(_cast, torch.float32, torch.float16), output)


def _cast(old: Any, new: Any, value: Any) -> Any:
    return value.to(new) if torch.is_tensor(value) and value.dtype == old else value
