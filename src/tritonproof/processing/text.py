"""Scripts that tokenise text, and that read filled masks back out of logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .script import Tensors, read_texts, softmax, text_column


def open_tokenizer(definition: str) -> Any:
    """Return the tokenizer that this JSON defines, with no padding and no truncation."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def padded(rows: Sequence[Any], filler: int = 0, side: str = "right") -> Any:
    """Join rows of integers into one array, filled up on that side."""
    arrays = [np.array(row, np.int64) for row in rows]
    longest = max(arrays, key=len)
    if not len(longest):
        raise ValueError("the text holds no tokens")
    table = np.full((len(rows), *longest.shape), filler, np.int64)
    for row, array in zip(table, arrays, strict=True):
        start = 0 if side == "right" else len(row) - len(array)
        row[start : start + len(array)] = array.reshape(-1, *longest.shape[1:])
    return table


def token_tensors(rows: Sequence[Any], pad_id: int, side: str = "right") -> Tensors:
    """Return a network's inputs for some of the tokenizer's encodings."""
    if not all(row.ids for row in rows):
        raise ValueError("a text holds no tokens")
    return {
        "input_ids": padded([row.ids for row in rows], pad_id, side),
        "attention_mask": padded([row.attention_mask for row in rows], 0, side),
        "token_type_ids": padded([row.type_ids for row in rows], 0, side),
    }


@dataclass
class Tokenise:
    """Turns `text`, and any `text_pair`, into a batch of token ids."""

    tokenizer: str
    pad_id: int
    # None for a model that takes any length.
    max_length: int | None
    truncation_side: str
    # This goes in front of each first text.
    prompt: str = ""
    padding_side: str = "right"

    def __post_init__(self) -> None:
        self._tokenizer = open_tokenizer(self.tokenizer)
        if self.max_length:
            self._tokenizer.enable_truncation(self.max_length, direction=self.truncation_side)

    def __call__(self, tensors: Tensors) -> Tensors:
        texts = read_texts(tensors["text"])
        pairs = read_texts(tensors["text_pair"]) if "text_pair" in tensors else [""] * len(texts)
        rows = [
            self._tokenizer.encode(self.prompt + text, pair or None)
            for text, pair in zip(texts, pairs, strict=True)
        ]
        return token_tensors(rows, self.pad_id, self.padding_side)


@dataclass
class FillMask:
    """Gives the best token for each text's first mask."""

    # The text of each token.
    spellings: list[str]
    mask_id: int

    def __call__(self, tensors: Tensors) -> Tensors:
        masked = tensors["input_ids"] == self.mask_id
        if not masked.any(axis=1).all():
            raise ValueError("a text has no mask among the tokens that the model takes")
        shares = softmax(tensors["logits"][np.arange(len(masked)), masked.argmax(axis=1)])
        labels = text_column(self.spellings[token] for token in shares.argmax(axis=1))
        return {"label": labels, "score": shares.max(axis=1)[:, None]}
