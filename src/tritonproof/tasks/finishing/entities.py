"""Group a tagger's tokens into entities, in each of the ways that deployments use."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import numpy as np

from tritonproof.tasks.finishing.items import expected_items, parse_items
from tritonproof.tasks.finishing.readings import Finished, Logits
from tritonproof.tensors import Array

# The kind, the first word, and one past the last.
Entity = tuple[str, int, int]
_PREFIX = re.compile("[BIESLU]-")


@dataclass(frozen=True)
class Grouping:
    """What gets a tag, how its tokens choose that tag, and whether neighbours are then joined."""

    unit: Literal["token", "word", "spaced"]
    choice: Literal["first", "average", "max"] = "first"
    joins: bool = True


GROUPINGS = {
    "entities": Grouping("word"),
    "entities-simple": Grouping("token"),
    "entities-average": Grouping("word", "average"),
    "entities-max": Grouping("word", "max"),
    "entities-spaced": Grouping("spaced"),
    "tagged-words": Grouping("word", joins=False),
    "tagged-tokens": Grouping("token", joins=False),
}


@dataclass(frozen=True)
class TokenisedText:
    """A text, with the spelling, the characters and the word of each of its tokens."""

    text: str
    tokens: Sequence[str]
    offsets: Sequence[tuple[int, int]]
    # None for a special token.
    words: Sequence[int | None]

    @classmethod
    def of(cls, text: str, encoding: Any) -> "TokenisedText":
        """Read what a fast tokenizer made of the text."""
        own = encoding.encodings[0]
        return cls(text, own.tokens, own.offsets, own.word_ids)

    def spaced_word(self, token: int) -> int:
        """Return the number of a token's word, where only spaces part words."""
        return len(self.text[: max(self.offsets[token][1], 1)].split()) - 1


def entities_of(tags: Sequence[str]) -> frozenset[Entity]:
    """Return the entities that IO, IOB1, IOB2 or IOBES tags mark.

    A tag with no prefix makes its word an entity of its own.
    """
    entities: list[Entity] = []
    is_open = False
    for position, tag in enumerate(tags):
        prefix, kind = tag.split("-", 1) if _PREFIX.match(tag) else ("S", tag)
        if is_open and prefix in "IEL" and entities[-1][0] == kind:
            entities[-1] = (kind, entities[-1][1], position + 1)
        elif tag != "O":
            entities.append((kind, position, position + 1))
        is_open = prefix in "BI"
    return frozenset(entities)


def finish_entities(grouping: Grouping, texts: Sequence[TokenisedText], logits: Logits) -> Finished:
    """Return each row's entities in JSON, and what a right answer must hold."""
    rows = zip(texts, logits.probabilities, strict=True)
    shown, right = zip(
        *(_row(grouping, text, shares, logits) for text, shares in rows), strict=True
    )
    return np.array(shown)[:, None], np.array(right)[:, None]


def _row(grouping: Grouping, text: TokenisedText, shares: Array, like: Logits) -> tuple[str, str]:
    real = [token for token, word in enumerate(text.words) if word is not None]
    unit_of = {"token": int, "word": text.words.__getitem__, "spaced": text.spaced_word}
    units = [list(tokens) for _, tokens in groupby(real, unit_of[grouping.unit])]  # type: ignore[call-overload]
    chosen = [_chosen(shares[unit], grouping.choice) for unit in units]
    tags = [like.names[int(each.argmax())] for each in chosen]
    slack = min(like.tie, 1)
    doubts = {
        number
        for number, (unit, each) in enumerate(zip(units, chosen, strict=True))
        if _is_near_tie(each, like.tie)
        or (grouping.choice == "max" and len(unit) > 1 and _is_near_tie(shares[unit].max(1), slack))
    }
    single = ((tag, n, n + 1) for n, tag in enumerate(tags) if tag != "O")
    shown = []
    sides: tuple[list[Any], list[Any]] = ([], [])
    for kind, first, stop in sorted(entities_of(tags) if grouping.joins else single, key=_place):
        tokens = [token for unit in units[first:stop] for token in unit]
        start, end = text.offsets[tokens[0]][0], text.offsets[tokens[-1]][1]
        words = text.text[start:end]
        # Deployments sum up the scores of an entity's tokens in many ways.
        scores = [*shares[tokens].max(axis=1), *(each.max() for each in chosen[first:stop])]
        pieces = [text.tokens[token] for token in tokens]
        fields = {
            "label": [kind, tags[first], _PREFIX.sub("", kind)],
            "text": [words, "".join(pieces), *([] if grouping.joins else pieces[:1])],
            "start": [start, end - len(words.lstrip())],
            "end": [end, end],
            "score": [float(min(scores)) - slack, float(max(scores)) + slack],
        }
        sides[bool(doubts & set(range(first - 1, stop + 1)))].append(fields)
        shown.append({"label": kind, "start": start, "end": end})
    return json.dumps(shown), expected_items(*sides, spare=2 * len(doubts))


def _place(entity: Entity) -> int:
    return entity[1]


def _chosen(shares: Array, choice: str) -> Array:
    if choice == "average":
        return shares.mean(axis=0)
    return shares[shares.max(axis=1).argmax() if choice == "max" else 0]


def _is_near_tie(shares: Array, tie: float) -> bool:
    second, best = np.sort(shares)[-2:]
    return bool(second >= best * np.exp(-tie))


def tags_in(answer: str, text: TokenisedText) -> list[str]:
    """Return the tag that an answer in JSON gives to each token."""
    tags = ["O"] * len(text.tokens)
    for item in parse_items(answer) or ():
        fields = dict(reversed(item))
        start = fields.get("start", text.text.find(str(fields.get("text"))))
        if not isinstance(start, int) or start < 0:
            continue
        end = fields.get("end", start + len(str(fields.get("text"))))
        label = str(fields.get("label"))
        inside = (n for n, (a, b) in enumerate(text.offsets) if a < b > start and a < float(end))
        for number, token in enumerate(inside):
            own = label if _PREFIX.match(label) else f"B-{label}"
            tags[token] = f"I-{_PREFIX.sub('', label)}" if number else own
    return tags
