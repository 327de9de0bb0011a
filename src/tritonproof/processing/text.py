"""Scripts that tokenise text, and that read tags and filled masks back out of logits."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .script import Tensors, read_texts, softmax, text_column

_PREFIX = re.compile("([BIESLU])-(.*)")


def open_tokenizer(definition: str) -> Any:
    """Return the tokenizer that this JSON defines, with no padding and no truncation."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def padded(rows: Sequence[Any], filler: int = 0) -> Any:
    """Join rows of integers into one array, filled up on the right."""
    arrays = [np.array(row, np.int64) for row in rows]
    longest = max(arrays, key=len)
    if not len(longest):
        raise ValueError("the text holds no tokens")
    table = np.full((len(rows), *longest.shape), filler, np.int64)
    for row, array in zip(table, arrays, strict=True):
        row[: len(array)] = array.reshape(-1, *longest.shape[1:])
    return table


@dataclass
class Tokenise:
    """Turns `text`, and any `text_pair`, into a batch of token ids."""

    tokenizer: str
    pad_id: int
    max_length: int
    truncation_side: str
    # This goes in front of each first text.
    prompt: str = ""
    # Whether to give each token's characters and word too.
    with_places: bool = False

    def __post_init__(self) -> None:
        self._tokenizer = open_tokenizer(self.tokenizer)
        self._tokenizer.enable_truncation(self.max_length, direction=self.truncation_side)

    def __call__(self, tensors: Tensors) -> Tensors:
        texts = read_texts(tensors["text"])
        pairs = read_texts(tensors["text_pair"]) if "text_pair" in tensors else [""] * len(texts)
        rows = [
            self._tokenizer.encode(self.prompt + text, pair or None)
            for text, pair in zip(texts, pairs, strict=True)
        ]
        made = {
            "input_ids": padded([row.ids for row in rows], self.pad_id),
            "attention_mask": padded([row.attention_mask for row in rows]),
            "token_type_ids": padded([row.type_ids for row in rows]),
        }
        if self.with_places:
            words = ([-1 if word is None else word for word in row.word_ids] for row in rows)
            made["word_ids"] = padded(list(words), -1)
            made["offsets"] = padded([row.offsets for row in rows])
        return made


@dataclass
class GroupEntities:
    """Gives each text's entities in JSON. A word takes the tag of its first token."""

    tags: list[str]

    def __call__(self, tensors: Tensors) -> Tensors:
        columns = (softmax(tensors["logits"]), tensors["word_ids"], tensors["offsets"])
        rows = zip(read_texts(tensors["text"]), *columns, strict=True)
        found = (json.dumps(self._entities(*row), ensure_ascii=False) for row in rows)
        return {"entities": text_column(found)}

    def _entities(self, text: str, shares: Any, word_ids: Any, offsets: Any) -> list[Any]:
        groups: list[tuple[str, list[Any]]] = []
        is_open = False
        for word in np.unique(word_ids[word_ids >= 0]):
            tokens = np.flatnonzero(word_ids == word)
            tag = self.tags[shares[tokens[0]].argmax()]
            prefix, kind = match.groups() if (match := _PREFIX.fullmatch(tag)) else ("S", tag)
            if is_open and prefix in "IEL" and groups[-1][0] == kind:
                groups[-1][1].append(tokens)
            elif tag != "O":
                groups.append((kind, [tokens]))
            is_open = prefix in "BI"
        entities = []
        for kind, words in groups:
            end = int(offsets[words[-1][-1], 1])
            span = text[offsets[words[0][0], 0] : end].lstrip()
            score = float(np.mean([shares[tokens[0]].max() for tokens in words]))
            entities.append(
                {"label": kind, "text": span, "start": end - len(span), "end": end, "score": score}
            )
        return entities


@dataclass
class FillMask:
    """Gives the best token for each text's first mask. With no mask, the label is empty."""

    # The text of each token.
    spellings: list[str]
    mask_id: int

    def __call__(self, tensors: Tensors) -> Tensors:
        masked = tensors["input_ids"] == self.mask_id
        shares = softmax(tensors["logits"][np.arange(len(masked)), masked.argmax(axis=1)])
        has_mask = masked.any(axis=1)
        best = zip(shares.argmax(axis=1), has_mask, strict=True)
        labels = text_column(self.spellings[token] if found else "" for token, found in best)
        return {"label": labels, "score": (shares.max(axis=1) * has_mask)[:, None]}
