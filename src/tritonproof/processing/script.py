"""What all scripts share: their settings file, and the form of their tensors."""

from collections.abc import Iterable
from typing import Any

import numpy as np

SETTINGS_FILE = "script.json"
FORMAT_VERSION = 2

# A script is a dataclass of settings that fit in JSON. It is called with one request's tensors,
# returns others, and raises ValueError if the request is at fault.
Tensors = dict[str, Any]


def read_texts(tensor: Any) -> list[str]:
    """Return the text of each row of a BYTES tensor."""
    return [item.decode() for item in tensor.ravel().tolist()]


def text_column(texts: Iterable[str]) -> Any:
    """Return a BYTES tensor with one text in each row."""
    return np.array([[text.encode()] for text in texts], object)


def softmax(logits: Any) -> Any:
    """Return probabilities that sum to 1 over the last axis, in double precision."""
    powers = np.exp(logits.astype(float) - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def sigmoid(logits: Any) -> Any:
    """Return a probability for each logit on its own, in double precision."""
    return 0.5 + 0.5 * np.tanh(logits.astype(float) / 2)
