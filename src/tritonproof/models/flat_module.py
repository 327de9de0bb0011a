"""Flatten a module's nested outputs into tensors with names that do not change."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tritonproof.models.user_code import UserCode, running


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, torch.Tensor):
        yield path, value
        return
    if isinstance(value, Mapping):
        items = list(value.items())
    elif dataclasses.is_dataclass(value):
        items = list(vars(value).items())
    elif isinstance(value, tuple | list):
        items = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    else:
        items = []
    for key, item in items:
        yield from _leaves(item, (*path, str(key)))


class FlatModule(torch.nn.Module):  # type: ignore[misc]
    """Wrap any module so that it takes tensors by name and returns a flat dict of tensors.

    With `by_position`, the inputs are passed on in order and without their names. `kept` names the
    only outputs that are returned. `code` answers any import that the module makes as it runs.
    """

    def __init__(
        self,
        module: Any,
        by_position: bool,
        kept: Sequence[str] | None = None,
        code: UserCode | None = None,
    ) -> None:
        super().__init__()
        self.module = module
        self.by_position = by_position
        self.kept = kept
        self.user_code = code

    def forward(self, **inputs: Any) -> dict[str, Any]:
        """Run the module, and name each tensor after its place in the result."""
        # Dynamo cannot trace through a lock.
        with running(None if torch.compiler.is_dynamo_compiling() else self.user_code):
            result = self.module(*inputs.values()) if self.by_position else self.module(**inputs)
        outputs: dict[str, Any] = {}
        for path, tensor in _leaves(result, ()):
            name = re.sub(r"\W", "_", "_".join(path))
            name = name if name[:1].isalpha() else f"output_{name}".rstrip("_")
            while name in inputs or name in outputs:
                name += "_out"
            outputs[name] = tensor
        return outputs if self.kept is None else {name: outputs[name] for name in self.kept}


class RowByRow(torch.nn.Module):  # type: ignore[misc]
    """Gives a batch axis to a flat module that takes one example at a time."""

    def __init__(self, module: FlatModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, **inputs: Any) -> dict[str, Any]:
        rows = zip(*inputs.values(), strict=True)
        results = [self.module(**dict(zip(inputs, row, strict=True))) for row in rows]
        return {name: torch.stack([each[name] for each in results]) for name in results[0]}
