"""Scripts that cut a text into windows for a tagger, and join its tags into entities.

They answer as transformers' pipeline does with a stride, and with each word's first tag.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .script import Tensors, read_texts, softmax, text_column
from .text import open_tokenizer, padded, token_tensors

# What `word_starts` holds for a token.
_NO_WORD = -1
_GOES_ON = 0
_STARTS = 1


@dataclass
class SplitText:
    """Turns each `text` into one or more rows of token ids. Each text's first row comes first."""

    tokenizer: str
    pad_id: int
    unknown_id: int | None
    max_length: int | None
    truncation_side: str
    # How many tokens neighbouring windows share.
    stride: int
    # The most rows that a request may make, beyond one for each text.
    max_windows: int

    def __post_init__(self) -> None:
        self._tokenizer = open_tokenizer(self.tokenizer)
        if self.max_length:
            self._tokenizer.enable_truncation(
                self.max_length, stride=self.stride, direction=self.truncation_side
            )
        self._marks_pieces = bool(getattr(self._tokenizer.model, "continuing_subword_prefix", ""))

    def __call__(self, tensors: Tensors) -> Tensors:
        texts = read_texts(tensors["text"])
        firsts = list(enumerate(map(self._tokenizer.encode, texts)))
        further = [(number, row) for number, first in firsts for row in first.overflowing]
        if len(further) > self.max_windows:
            raise ValueError(
                f"its texts need {len(further)} further windows of {self.max_length} tokens, and "
                f"the limit is {self.max_windows}. Send fewer or shorter ones"
            )
        owners, rows = zip(*firsts, *further, strict=True)
        starts = [list(self._word_starts(texts[n], row)) for n, row in [*firsts, *further]]
        return token_tensors(rows, self.pad_id) | {
            "word_starts": padded(starts, _NO_WORD),
            "offsets": padded([row.offsets for row in rows]),
            "owner": np.array(owners)[:, None],
            "passage": text_column(texts[number] for number in owners),
        }

    def _word_starts(self, text: str, row: Any) -> Iterator[int]:
        for token, (start, end), is_special in zip(
            row.ids, row.offsets, row.special_tokens_mask, strict=True
        ):
            if is_special:
                yield _NO_WORD
            elif token == self.unknown_id:
                yield _STARTS
            elif self._marks_pieces:
                is_whole = len(self._tokenizer.id_to_token(token)) == end - start
                yield _STARTS if is_whole else _GOES_ON
            else:
                yield _STARTS if not start or " " in text[start - 1 : start + 1] else _GOES_ON


@dataclass
class GroupEntities:
    """Gives each text's entities in JSON. A word takes the tag of its first token."""

    tags: list[str]

    def __call__(self, tensors: Tensors) -> Tensors:
        owners = tensors["owner"].ravel()
        answers = []
        for owner in np.unique(owners):
            windows = np.flatnonzero(owners == owner).tolist()
            found = [entity for each in windows for entity in self._entities(tensors, each)]
            answers.append(_without_overlaps(found) if len(windows) > 1 else found)
        return {"entities": text_column(json.dumps(each, ensure_ascii=False) for each in answers)}

    def _entities(self, tensors: Tensors, window: int) -> Iterator[dict[str, Any]]:
        shares = softmax(tensors["logits"][window])
        words: list[list[int]] = []
        for token, mark in enumerate(tensors["word_starts"][window]):
            if mark == _GOES_ON and words:
                words[-1].append(token)
            elif mark != _NO_WORD:
                words.append([token])

        groups: list[tuple[str, list[list[int]]]] = []
        for word in words:
            tag = self.tags[shares[word[0]].argmax()]
            kind = tag[2:] if tag.startswith(("B-", "I-")) else tag
            if groups and groups[-1][0] == kind and not tag.startswith("B-"):
                groups[-1][1].append(word)
            else:
                groups.append((kind, [word]))

        text = tensors["passage"][window, 0].decode()
        offsets = tensors["offsets"][window].tolist()
        for _, group in groups:
            label = self.tags[shares[group[0][0]].argmax()].split("-", 1)[-1]
            start = offsets[group[0][0]][0]
            end = offsets[group[-1][-1]][1]
            score = float(np.mean([shares[word[0]].max() for word in group]))
            if label != "O":
                yield {
                    "label": label,
                    "text": text[start:end],
                    "start": start,
                    "end": end,
                    "score": score,
                }


def _without_overlaps(entities: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where windows disagree, the longer entity stays, and then the surer one."""

    def weight(entity: dict[str, Any]) -> tuple[int, float]:
        return entity["end"] - entity["start"], entity["score"]

    kept: list[dict[str, Any]] = []
    for entity in sorted(entities, key=lambda each: each["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=weight)
        else:
            kept.append(entity)
    return kept
