"""Tag each word of a text, and score the tags by whole entities as CoNLL does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from tritonproof.core.binding import BATCH, LENGTH, Port
from tritonproof.data.records import Record
from tritonproof.errors import InputError
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.processing.text import GroupEntities
from tritonproof.spec import Spec
from tritonproof.tasks.codec import EncodedRow
from tritonproof.tasks.finishing.classes import ClassOutputs
from tritonproof.tasks.finishing.entities import Entity, TokenisedText, entities_of
from tritonproof.tasks.labels import Labels
from tritonproof.tasks.raw_interface import Postprocessing, Preprocessing, column
from tritonproof.tasks.text.text_requests import TEXT, Texts
from tritonproof.tasks.text.text_task import LABEL, Text, TextTask
from tritonproof.tensors import DYNAMIC, Arrays

_WORDS = ("tokens", "words", "text", "sentence")
_TAGS = ("tags", "ner_tags", *LABEL)


@dataclass(frozen=True)
class Tagging:
    """This is a tagger's prediction: the words of a text, and the entities among them."""

    words: Sequence[str]
    entities: frozenset[Entity]

    def __str__(self) -> str:
        ordered = sorted(self.entities, key=lambda entity: entity[1])
        return "; ".join(f"{kind} {a}: {' '.join(self.words[a:b])}" for kind, a, b in ordered)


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
        self.classes = ClassOutputs(self._labels.names, spec.readings, spec.mistake, per_token=True)

    def sample_examples(self) -> Sequence[Text]:
        tags = (f"{prefix}-{kind}" for prefix in "BI" for kind in ("PER", "ORG", "LOC"))
        return self._sample("entities", labelled=all(map(self._labels.knows, tags)))

    def preprocessing(self) -> Preprocessing:
        step = super().preprocessing()
        extras = [column("word_ids", "INT64", DYNAMIC), column("offsets", "INT64", DYNAMIC, 2)]
        script = replace(step.script, with_places=True)
        return replace(step, script=script, inputs=step.inputs[:1], extras=extras)

    def postprocessing(self) -> Postprocessing:
        script = GroupEntities(self._labels.names)
        return Postprocessing(script, [column("entities")], also_takes=[TEXT])

    def measure(self, label: frozenset[Entity], prediction: Tagging) -> dict[str, float]:
        found = prediction.entities
        return {"f1": _f1(len(label & found), len(label) + len(found))}

    def gaps_in(self, predictions: Sequence[Tagging]) -> Sequence[str]:
        is_empty = not any(each.entities for each in predictions)
        return ["texts with an entity in them, since the data has none"] if is_empty else []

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

    def _texts(self, example: Text, length: int) -> list[Texts]:
        words = iter("".join(word.split()) or "_" for word in _words(example))
        counts = (encoding["words"] for encoding in self._tokenised(example, length))
        return [(" ".join(islice(words, count)), None) for count in counts]

    def _text_row(self, row: Texts, length: int) -> tuple[Arrays, object]:
        [encoding] = super()._tokenised(Text("", *row), length)
        return self._row(encoding)[0], TokenisedText.of(row[0], encoding)

    def _predict_rows(
        self, example: Text, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Tagging:
        tags: list[str] = []
        for row, arrays in zip(rows, outputs, strict=True):
            best = arrays["logits"].argmax(axis=-1).tolist()
            word_ids, count = _words_of_tokens(row.detail)
            # Reversed, so that a word's first token is the one that counts.
            by_word = dict(zip(word_ids[::-1], best[::-1], strict=True))
            names = self._labels.names
            tags += [names[by_word[word]] if word in by_word else "O" for word in range(count)]
        return Tagging(_words(example), entities_of(tags))


def _words_of_tokens(row: Any) -> tuple[list[int | None], int]:
    """Return the number of each token's word, and how many words the row has."""
    if not isinstance(row, TokenisedText):
        return row.word_ids(), row["words"]
    real = (word is not None and a < b for word, (a, b) in zip(row.words, row.offsets, strict=True))
    words = [row.spaced_word(token) if is_real else None for token, is_real in enumerate(real)]
    return words, len(row.text.split())


def _split(text: str) -> list[str]:
    return re.findall(r"\w+|\S", text)


def _words(example: Text) -> list[str]:
    return _split(example.text) if isinstance(example.text, str) else list(example.text)
