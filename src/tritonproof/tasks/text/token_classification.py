"""Tag each word of a text, and score the tags by whole entities as CoNLL does."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import NonNegativeInt

from tritonproof.core.binding import BATCH, LENGTH, Binding, Port
from tritonproof.data.records import Record
from tritonproof.errors import InputError
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.spec import Spec
from tritonproof.tasks.codec import Codec, EncodedRow
from tritonproof.tasks.finishing.classes import ClassOutputs
from tritonproof.tasks.finishing.entities import GROUPINGS, Entity, TokenisedText, entities_of
from tritonproof.tasks.finishing.readings import softmax
from tritonproof.tasks.labels import Labels
from tritonproof.tasks.text.raw_tags import TaggedWindow, TaggerCodec
from tritonproof.tasks.text.text_requests import Texts
from tritonproof.tasks.text.text_task import LABEL, Text, TextOptions, TextTask
from tritonproof.tasks.text.tokens import IDS, TYPES
from tritonproof.tensors import Arrays, Signature

_WORDS = ("tokens", "words", "text", "sentence")
_WINDOWS = "windows"
_USUAL_STRIDE = 128
_TAGS = ("tags", "ner_tags", *LABEL)


class TaggingOptions(TextOptions):
    """The `task_options` of a tagger."""

    # How many tokens the windows of a long raw text share.
    stride: NonNegativeInt | None = None


@dataclass(frozen=True)
class Tagging:
    """This is a tagger's prediction: the words of a text, and the entities among them."""

    words: Sequence[str]
    entities: frozenset[Entity]
    # Whether the deployment cuts the text short.
    is_cut: bool = False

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
    _options_class = TaggingOptions
    _settings: TaggingOptions
    _text_codec_class = TaggerCodec

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        if not self.tokenizer.is_fast:
            raise InputError("Tags need to know each token's word. Use a fast tokenizer.")
        self.labels = Labels.of(checkpoint.config)
        self.outputs = (Port("logits", "float", axes=(BATCH, LENGTH, len(self.labels.names))),)
        self.classes = ClassOutputs(
            self.labels.names, spec.readings, spec.mistake, softmax, per_token=True
        )
        room = (
            self.text_limit or self.layout.max_length
        ) - self.tokenizer.num_special_tokens_to_add()
        stride = self._settings.stride
        self.stride = min(_USUAL_STRIDE, room // 4) if stride is None else stride
        if self.stride >= room:
            raise spec.mistake("task_options.stride", f"it must be below {room}. Lower it.")

    def preparations(self, offered: Signature, name_map: Mapping[str, str]) -> Mapping[str, str]:
        takes_text = self.input_ports(offered, name_map) is not self.inputs
        if not (
            self.text_limit and takes_text and any(i.datatype == "BYTES" for i in offered.outputs)
        ):
            return {}
        return {
            "cut": f"cuts a text at {self.text_limit} tokens, as the pipeline does by default",
            _WINDOWS: f"tags long texts in windows, as the pipeline does with stride={self.stride}",
        }

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        codec = super().codec(binding, examples)
        if isinstance(codec, TaggerCodec):
            codec.config = self.checkpoint.config
        return codec

    def sample_examples(self) -> Sequence[Text]:
        tags = (f"{prefix}-{kind}" for prefix in "BI" for kind in ("PER", "ORG", "LOC"))
        return self._sample("entities", labelled=all(map(self.labels.knows, tags)))

    def measure(self, label: frozenset[Entity], prediction: Tagging) -> dict[str, float]:
        found = prediction.entities
        return {"f1": _f1(len(label & found), len(label) + len(found))}

    def gaps_in(self, predictions: Sequence[Tagging]) -> Sequence[str]:
        gaps = []
        if not any(each.entities for each in predictions):
            gaps.append("texts with an entity in them, since the data has none")
        if cut := sum(each.is_cut for each in predictions):
            gaps.append(f"the ends of {cut:,} of the texts, which the deployment cuts off")
        return gaps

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
        numbers = (self.labels.number(tag, record, column or "") for tag in tags)
        label = entities_of(["O" if n is None else self.labels.names[n] for n in numbers])
        return Text(record.identifier(number), tuple(words), label=label)

    def _tokenised(self, example: Text, length: int | None) -> list[Any]:
        """A long text goes on in further rows, so that no word is left untagged."""
        words = _words(example)
        encodings = []
        while words:
            encoding = self.tokenizer(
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

    def _texts(self, example: Text) -> Texts:
        return " ".join("".join(word.split()) or "_" for word in _words(example)), None

    def _windows(self, binding: Binding, row: Texts) -> list[tuple[Arrays, Any]]:
        text = row[0]
        limit = self.text_limit
        groupings = [GROUPINGS[p.reading] for p in binding.output_ports if p.reading in GROUPINGS]
        splits = binding.preparation == _WINDOWS and all(e.is_the_pipelines for e in groupings)
        [whole] = self.tokenizer(text, verbose=False).encodings
        options = {"return_overflowing_tokens": True, "stride": self.stride} if splits else {}
        encodings = self.tokenizer(
            text, truncation=bool(limit), max_length=limit, **options
        ).encodings
        is_cut = not splits and len(encodings[0]) < len(whole)
        return [
            (
                self._row({IDS: each.ids, TYPES: each.type_ids})[0],
                TaggedWindow(text, each, TokenisedText(text, whole), is_cut),
            )
            for each in encodings
        ]

    def _predict_rows(
        self, example: Text, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Tagging:
        tags: list[str] = []
        for row, arrays in zip(rows, outputs, strict=True):
            best = arrays["logits"].argmax(axis=-1).tolist()
            word_ids, count = _words_of_tokens(row.detail, len(best))
            # Reversed, so that a word's first token is the one that counts.
            by_word = dict(zip(word_ids[::-1], best[::-1], strict=True))
            names = self.labels.names
            tags += [names[by_word[word]] if word in by_word else "O" for word in range(count)]
        is_cut = any(isinstance(row.detail, TaggedWindow) and row.detail.is_cut for row in rows)
        return Tagging(_words(example), entities_of(tags), is_cut)


def _words_of_tokens(row: Any, token_count: int) -> tuple[list[int | None], int]:
    """Return the number of each token's word, and how many words the row has."""
    if not isinstance(row, TaggedWindow):
        return row.word_ids(), row["words"]
    # Entities give a tag to every token of the text, and logits only to those of one window.
    text = row if len(row.encoding) == token_count else row.whole
    places = zip(text.encoding.word_ids, text.encoding.offsets, strict=True)
    real = (word is not None and start < end for word, (start, end) in places)
    words = [text.spaced_word(token) if is_real else None for token, is_real in enumerate(real)]
    return words, len(text.text.split())


def _split(text: str) -> list[str]:
    return re.findall(r"\w+|\S", text)


def _words(example: Text) -> list[str]:
    return _split(example.text) if isinstance(example.text, str) else list(example.text)
