"""Tag each word of a text, and score the tags by whole entities as CoNLL does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tritonproof.data.records import Record
from tritonproof.errors import InputError
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.runners.binding import BATCH, LENGTH, Port
from tritonproof.spec import Spec
from tritonproof.tasks.codec import EncodedRow
from tritonproof.tasks.labels import Labels
from tritonproof.tasks.text.text_task import LABEL, Text, TextTask
from tritonproof.tensors import Arrays

_WORDS = ("tokens", "words", "text", "sentence")
_TAGS = ("tags", "ner_tags", *LABEL)

# The kind, the first word, and one past the last.
Entity = tuple[str, int, int]


@dataclass(frozen=True)
class Tagging:
    """This is a tagger's prediction: the words of a text, and the entities among them."""

    words: Sequence[str]
    entities: frozenset[Entity]

    def __str__(self) -> str:
        ordered = sorted(self.entities, key=lambda entity: entity[1])
        return "; ".join(f"{kind} {a}: {' '.join(self.words[a:b])}" for kind, a, b in ordered)


def entities_of(tags: Sequence[str]) -> frozenset[Entity]:
    """Return the entities that IO, IOB1, IOB2 or IOBES tags mark.

    A tag with no prefix makes its word an entity of its own.
    """
    entities: list[Entity] = []
    is_open = False
    for position, tag in enumerate(tags):
        prefix, kind = tag.split("-", 1) if re.match("[BIESLU]-", tag) else ("S", tag)
        if is_open and prefix in "IEL" and entities[-1][0] == kind:
            entities[-1] = (kind, entities[-1][1], position + 1)
        elif tag != "O":
            entities.append((kind, position, position + 1))
        is_open = prefix in "BI"
    return frozenset(entities)


def _f1(shared: int, total: int) -> float:
    return 2 * shared / total if total else 1.0


class TokenClassification(TextTask):
    """This is the task of a model that tags words, such as one that finds named entities."""

    name = "token-classification"
    auto_class = "AutoModelForTokenClassification"
    architecture_suffixes = ("ForTokenClassification",)
    quality_metric = "f1"
    columns = (*_WORDS, *_TAGS, "id")

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        if not self._tokenizer.is_fast:
            raise InputError("Tags need to know each token's word. Use a fast tokenizer.")
        self._labels = Labels.of(checkpoint.config)
        self.outputs = (Port("logits", "float", axes=(BATCH, LENGTH, len(self._labels.names))),)
        self.class_names = {"logits": self._labels.names}

    def sample_examples(self) -> Sequence[Text]:
        tags = (f"{prefix}-{kind}" for prefix in "BI" for kind in ("PER", "ORG", "LOC"))
        return self._sample("entities", labelled=all(map(self._labels.knows, tags)))

    def measure(self, label: frozenset[Entity], prediction: Tagging) -> dict[str, float]:
        found = prediction.entities
        return {"f1": _f1(len(label & found), len(label) + len(found))}

    def pooled_metrics(
        self, examples: Sequence[Text], predictions: Sequence[Tagging | None]
    ) -> dict[str, float]:
        found = [each.entities if each else frozenset() for each in predictions]
        pairs = list(zip((example.label for example in examples), found, strict=True))
        shared = sum(len(right & given) for right, given in pairs)
        return {"f1": _f1(shared, sum(len(right) + len(given) for right, given in pairs))}

    def _example(self, record: Record, number: int) -> Text:
        column = record.find(*_TAGS)
        words = record.value(*_WORDS)
        tags = record.value(*_TAGS)
        if not isinstance(words, list):
            text = record.text(*_WORDS)
            words = text.split() if column else _split(text)
        if not words or not all(isinstance(word, str) for word in words):
            raise record.mistake("'tokens' must be a list of words, or text.")
        if tags is None:
            return Text(record.identifier(number), tuple(words))
        tags = tags if isinstance(tags, list) else str(tags).split()
        if len(tags) != len(words):
            raise record.mistake(
                f"there are {len(words)} words and {len(tags)} tags. Tag each word."
            )
        numbers = (self._labels.number(tag, record, column or "") for tag in tags)
        label = entities_of(["O" if n is None else self._labels.names[n] for n in numbers])
        return Text(record.identifier(number), tuple(words), label=label)

    def _tokenised(self, example: Text, length: int) -> list[Any]:
        """A long text goes on in further rows, so that no word is left untagged."""
        words = _words(example)
        encodings = []
        while words:
            encoding = self._tokenizer(
                words[:length],
                is_split_into_words=True,
                truncation=True,
                max_length=length,
                return_token_type_ids=True,
            )
            seen = [word for word in encoding.word_ids() if word is not None]
            encoding["words"] = max(seen, default=len(words[:length]) - 1) + 1
            encodings.append(encoding)
            words = words[encoding["words"] :]
        return encodings

    def _predict_rows(
        self, example: Text, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Tagging:
        tags: list[str] = []
        for row, arrays in zip(rows, outputs, strict=True):
            best = arrays["logits"].argmax(axis=-1).tolist()
            # Reversed, so that a word's first token is the one that counts.
            by_word = dict(zip(row.detail.word_ids()[::-1], best[::-1], strict=True))
            names = self._labels.names
            tags += [names[by_word[w]] if w in by_word else "O" for w in range(row.detail["words"])]
        return Tagging(_words(example), entities_of(tags))


def _split(text: str) -> list[str]:
    return re.findall(r"\w+|\S", text)


def _words(example: Text) -> list[str]:
    return _split(example.text) if isinstance(example.text, str) else list(example.text)
