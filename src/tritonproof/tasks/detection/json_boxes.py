"""Take a detector's answer in JSON apart into arrays, as if each key were an output of its own."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tritonproof.tensors import Arrays, bytes_of, is_text

# Four such keys side by side are one box. It goes by the name of their format.
_BOX_KEYS = (
    ("xyxy", ("xmin", "ymin", "xmax", "ymax")),
    ("xyxy", ("x_min", "y_min", "x_max", "y_max")),
    ("xyxy", ("x1", "y1", "x2", "y2")),
    ("xyxy", ("x0", "y0", "x1", "y1")),
    ("xyxy", ("left", "top", "right", "bottom")),
    ("box", ("x", "y", "w", "h")),
    ("box", ("x", "y", "width", "height")),
    ("box", ("left", "top", "width", "height")),
    ("cxcywh", ("cx", "cy", "w", "h")),
)


def unpacked(outputs: Arrays) -> Arrays:
    """Replace each of one picture's outputs that is JSON by its keys, as in `result.score`."""
    found: Arrays = {}
    for name, array in outputs.items():
        parts = {name: array}
        if is_text(array) and array.size:
            with suppress(ValueError, RecursionError):
                values = [json.loads(each) for each in bytes_of(array)]
                if all(isinstance(each, dict | list) for each in values):
                    parts = dict(_arrays(values[0] if len(values) == 1 else values, name))
        found |= parts
    return found


def _arrays(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and len(value) == 1 and _lists_objects(value[0]):
        # This is the list for a batch of one.
        value = value[0]
    if _lists_objects(value):
        present = dict.fromkeys(key for item in value for key in item)
        value = {key: [item.get(key) for item in value] for key in present}
    if not isinstance(value, dict):
        array = np.asarray(value)
        yield path, array.astype(str) if array.dtype.kind == "O" else array
        return
    for name, keys in _BOX_KEYS:
        if set(keys) <= value.keys():
            yield (
                f"{path}.{name}",
                np.stack([np.asarray(value[key], float) for key in keys], axis=-1),
            )
            value = {key: each for key, each in value.items() if key not in keys}
    for key, inner in value.items():
        yield from _arrays(inner, f"{path}.{key}")


def _lists_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)
