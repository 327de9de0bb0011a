"""A tagger's entities, in each of the ways that transformers and other deployments group them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tritonproof.tasks.finishing.json_answers import parse_items

# The kind, the first word, and one past the last.
Entity = tuple[str, int, int]
TAG_PREFIX = re.compile("[BIESLU]-")


@dataclass(frozen=True)
class Grouping:
    """How tokens become entities."""

    # The pipeline's own `aggregation_strategy`, or else what parts the words.
    strategy: Literal["first", "simple", "average", "max", "none", "by-tokenizer", "by-spaces"]
    # For words that the pipeline does not part: whether neighbours of one kind are joined.
    joins: bool = True

    @property
    def is_the_pipelines(self) -> bool:
        return not self.strategy.startswith("by-")


GROUPINGS = {
    "entities-first": Grouping("first"),
    "entities": Grouping("by-tokenizer"),
    "entities-simple": Grouping("simple"),
    "entities-average": Grouping("average"),
    "entities-max": Grouping("max"),
    "entities-spaced": Grouping("by-spaces"),
    "tagged-words": Grouping("by-tokenizer", joins=False),
    "tagged-tokens": Grouping("none"),
}


@dataclass(frozen=True)
class TokenisedText:
    """A text, with what a fast tokenizer made of all or some of it."""

    text: str
    encoding: Any

    def spaced_word(self, token: int) -> int:
        """Return the number of a token's word, where only spaces part words."""
        return len(self.text[: max(self.encoding.offsets[token][1], 1)].split()) - 1


def entities_of(tags: Sequence[str]) -> frozenset[Entity]:
    """Return the entities that IO, IOB1, IOB2 or IOBES tags mark.

    A tag with no prefix makes its word an entity of its own.
    """
    entities: list[Entity] = []
    is_open = False
    for position, tag in enumerate(tags):
        prefix, kind = tag.split("-", 1) if TAG_PREFIX.match(tag) else ("S", tag)
        if is_open and prefix in "IEL" and entities[-1][0] == kind:
            entities[-1] = (kind, entities[-1][1], position + 1)
        elif tag != "O":
            entities.append((kind, position, position + 1))
        is_open = prefix in "BI"
    return frozenset(entities)


def tags_in(answer: str, text: TokenisedText) -> list[str]:
    """Return the tag that an answer in JSON gives to each token."""
    offsets = text.encoding.offsets
    tags = ["O"] * len(offsets)
    for item in parse_items(answer) or ():
        fields = {each.field: each.value for each in reversed(item)}
        start = fields.get("start", text.text.find(str(fields.get("text"))))
        if not isinstance(start, int) or start < 0:
            continue
        end = fields.get("end", start + len(str(fields.get("text"))))
        label = str(fields.get("label"))
        inside = (n for n, (a, b) in enumerate(offsets) if a < b > start and a < float(end))
        for number, token in enumerate(inside):
            own = label if TAG_PREFIX.match(label) else f"B-{label}"
            tags[token] = f"I-{TAG_PREFIX.sub('', label)}" if number else own
    return tags
