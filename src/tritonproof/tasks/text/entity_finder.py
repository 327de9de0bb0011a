"""Find a text's entities from its logits, and say which of them a near-tie leaves in doubt."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, groupby
from typing import Any

import numpy as np

from tritonproof.models.pipelines import Tagger
from tritonproof.tasks.finishing.entities import TAG_PREFIX, Grouping, TokenisedText, entities_of
from tritonproof.tasks.finishing.items import Fields, expected_items
from tritonproof.tasks.finishing.readings import softmax
from tritonproof.tensors import Array

# A first character, and one past the last.
Span = tuple[int, int]


@dataclass(frozen=True)
class _Window:
    """The tokens of one of the model's rows, with their scores."""

    encoding: Any
    logits: Array
    # The tokens of each thing that gets a tag of its own.
    words: list[list[int]]

    @cached_property
    def offsets(self) -> list[Span]:
        return list(self.encoding.offsets)

    @cached_property
    def shares(self) -> Array:
        return softmax(self.logits)

    def span(self, first: int, last: int) -> Span:
        """Return the characters from one word to another, as far as there are such words."""
        words = self.words[max(first, 0) : last + 1]
        return self.offsets[words[0][0]][0], self.offsets[words[-1][-1]][1]


@dataclass(frozen=True)
class EntityFinder:
    """Finds a text's entities in one way, and says which of them a near-tie leaves in doubt."""

    grouping: Grouping
    config: Any
    tokenizer: Any
    # Tags whose logits are this close may come in either order.
    tie: float

    def answer(self, text: str, rows: Sequence[tuple[Any, Array]]) -> tuple[str, str]:
        """Return the entities in JSON, and what a right answer must hold.

        `rows` has the encoding and the logits of each of the text's windows.
        """
        windows = [_Window(each, logits, self._words(text, each)) for each, logits in rows]
        doubts = [span for window in windows for span in self._doubts(window)]
        if self.grouping.is_the_pipelines:
            found = self._tagger.entities(text, rows)
        else:
            found = list(self._grouped(windows[0]))
        if len(rows) > 1:
            doubts = self._spread(
                [e for row in rows for e in self._tagger.entities(text, [row])], doubts
            )

        sure = []
        doubtful = []
        for entity in found:
            right = self._right_fields(text, entity, windows)
            if any(_touch((entity["start"], entity["end"]), span) for span in doubts):
                doubtful.append(right)
            else:
                sure.append(right)
        shown = [{"label": _label(e), "start": e["start"], "end": e["end"]} for e in found]
        return json.dumps(shown), expected_items(sure, doubtful, 2 * len(doubts), echo=[text])

    @property
    def _tagger(self) -> Tagger:
        return Tagger(self.config, self.tokenizer, self.grouping.strategy)

    def _words(self, text: str, encoding: Any) -> list[list[int]]:
        if self.grouping.is_the_pipelines:
            return self._tagger.words(text, encoding)
        word_ids = encoding.word_ids
        real = [token for token, word in enumerate(word_ids) if word is not None]
        if self.grouping.strategy == "by-spaces":
            word_of = TokenisedText(text, encoding).spaced_word
        else:
            word_of = word_ids.__getitem__
        return [list(tokens) for _, tokens in groupby(real, word_of)]

    def _grouped(self, window: _Window) -> Iterator[dict[str, Any]]:
        firsts = [window.shares[word[0]] for word in window.words]
        tags = [self.config.id2label[int(each.argmax())] for each in firsts]
        entities = {(tag, n, n + 1) for n, tag in enumerate(tags) if tag != "O"}
        if self.grouping.joins:
            # As in the pipeline, a tag with no prefix goes on with the entity before it.
            entities = set(
                entities_of([t if TAG_PREFIX.match(t) or t == "O" else f"I-{t}" for t in tags])
            )
        for kind, first, stop in sorted(entities, key=lambda entity: entity[1]):
            start, end = window.span(first, stop - 1)
            yield {"entity": kind, "score": firsts[first].max(), "start": start, "end": end}

    def _doubts(self, window: _Window) -> Iterator[Span]:
        """Yield each word whose tag is a near-tie, with its neighbours."""
        strategy = self.grouping.strategy
        for number, word in enumerate(window.words):
            shares = window.shares[word]
            chosen = shares[shares.max(axis=1).argmax() if strategy == "max" else 0]
            chosen = shares.mean(axis=0) if strategy == "average" else chosen
            has_rival = (
                strategy == "max" and len(word) > 1 and _is_near_tie(shares.max(1), self._slack)
            )
            if has_rival or _is_near_tie(chosen, self.tie):
                yield window.span(number - 1, number + 1)

    def _spread(self, entities: list[dict[str, Any]], doubts: list[Span]) -> list[Span]:
        """Where windows overlap, an entity in doubt, or a near-tie of two, decides which stays."""
        spans = [(each["start"], each["end"]) for each in entities]
        spread = [span for span in spans if any(_touch(span, doubt) for doubt in doubts)]
        for (one, span), (other, rival) in combinations(zip(entities, spans, strict=True), 2):
            is_rival = _touch(span, rival) and span[1] - span[0] == rival[1] - rival[0]
            differs = (span, _label(one)) != (rival, _label(other))
            if is_rival and differs and abs(one["score"] - other["score"]) <= self._slack:
                spread += [span, rival]
        return doubts + spread

    def _right_fields(self, text: str, entity: dict[str, Any], windows: list[_Window]) -> Fields:
        start = entity["start"]
        end = entity["end"]
        # Deployments sum up the scores of an entity's tokens in many ways.
        scores = [float(entity["score"])]
        tags = []
        places = []
        pieces = []
        for window in windows:
            inside = [
                token
                for word in window.words
                for token in word
                if start <= window.offsets[token][0] and window.offsets[token][1] <= end
            ]
            scores += window.shares[inside].max(axis=1).tolist()
            tags += [self.config.id2label[int(window.shares[n].argmax())] for n in inside[:1]]
            places += inside[:1]
            pieces.append(
                [
                    self.tokenizer.convert_ids_to_tokens(n)
                    for n in np.take(window.encoding.ids, inside).tolist()
                ]
            )
        label = _label(entity)
        kind = TAG_PREFIX.sub("", label)
        words = text[start:end]
        spellings = [words, entity.get("word", words), *map("".join, pieces)]
        return {
            "label": [label, kind, *(tag for tag in tags if TAG_PREFIX.sub("", tag) == kind)],
            "text": spellings if self.grouping.joins else spellings + pieces[0][:1],
            "start": [start, end - len(words.lstrip())],
            "end": [end, end],
            "score": [min(scores) - self._slack, max(scores) + self._slack],
            "index": [entity["index"]] if "index" in entity else places[:1] or [-1],
        }

    @property
    def _slack(self) -> float:
        return min(self.tie, 1)


def _label(entity: dict[str, Any]) -> str:
    return str(entity["entity_group" if "entity_group" in entity else "entity"])


def _touch(one: Span, other: Span) -> bool:
    """A token that is only a space, or half a character, may have no width."""
    if one[0] == one[1] or other[0] == other[1]:
        return one[0] <= other[1] and other[0] <= one[1]
    return one[0] < other[1] and other[0] < one[1]


def _is_near_tie(shares: Array, tie: float) -> bool:
    second, best = np.sort(shares)[-2:]
    return bool(second >= best * np.exp(-tie))
