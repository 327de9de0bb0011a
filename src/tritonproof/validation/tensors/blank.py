"""Tell an answer that holds nothing, such as no box, no entity or no word."""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from tritonproof.core.sequence_arrays import SHAPES_SUFFIX
from tritonproof.tensors import ALTERNATIVES_SUFFIX, Array, Arrays, bytes_of, is_text

_LONGEST_BLANK_TEXT = 256


def is_blank(outputs: Arrays) -> bool:
    """Say whether every output is empty, or is a list of nothing but padding."""
    arrays = [a for n, a in outputs.items() if not n.endswith((ALTERNATIVES_SUFFIX, SHAPES_SUFFIX))]
    if any(not array.size for array in arrays):
        # Beside an empty list, an integer is its count or the input's size.
        return all(_holds_nothing(a) for a in arrays if a.dtype.kind not in "iub")
    # One number for a row is an answer, even if it is 0.
    has_list = any(is_text(array) or array.size > len(array) for array in arrays)
    return has_list and all(map(_holds_nothing, arrays))


def _holds_nothing(array: Array) -> bool:
    if is_text(array):
        return all(map(_is_blank_text, bytes_of(array)))
    # Its first value nearly always settles it, and an output may have millions.
    return all(np.isin(part, (0, -1)).all() for part in (array.flat[:1], array))


def _is_blank_text(text: bytes) -> bool:
    if text.lstrip().startswith((b"[", b"{")) and len(text) <= _LONGEST_BLANK_TEXT:
        with suppress(ValueError):
            return _has_no_value(json.loads(text))
    return not text.strip()


def _has_no_value(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_has_no_value, value.values() if isinstance(value, dict) else value))
    return value in (None, "", 0)
