"""What the names under `ignore` stand for."""

import json
from collections.abc import Collection
from typing import Any

from tritonproof.tensors import Arrays, bytes_of, is_text, strings


def is_ignored(name: str, ignored: Collection[str]) -> bool:
    """Say whether the user has named this, or the output or field that it is inside."""
    return any(name == each or name.startswith(f"{each}.") for each in ignored)


def without_fields(outputs: Arrays, ignored: Collection[str]) -> Arrays:
    """Return a response without the ignored fields of its answers in JSON."""
    kept = dict(outputs)
    for name, array in outputs.items():
        if any(each.startswith(f"{name}.") for each in ignored) and is_text(array):
            kept[name] = strings(
                [_pruned_text(t, name, ignored) for t in bytes_of(array)], array.shape
            )
    return kept


def _pruned_text(text: bytes, name: str, ignored: Collection[str]) -> bytes:
    try:
        return json.dumps(_pruned(json.loads(text), name, ignored)).encode()
    except (ValueError, RecursionError):
        return text


def _pruned(value: Any, path: str, ignored: Collection[str]) -> Any:
    if isinstance(value, list):
        return [_pruned(each, path, ignored) for each in value]
    if isinstance(value, dict):
        kept = (key for key in value if f"{path}.{key}" not in ignored)
        return {key: _pruned(value[key], f"{path}.{key}", ignored) for key in kept}
    return value
