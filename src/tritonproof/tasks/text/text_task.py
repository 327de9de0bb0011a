"""The base of tasks that encode a text, or a pair of texts, into one row."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveInt

from tritonproof.core.binding import BATCH, LENGTH, Binding, Port
from tritonproof.data.json_files import read_json
from tritonproof.data.records import Record
from tritonproof.disk_lists import spooled
from tritonproof.errors import InputError
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.spec import Spec
from tritonproof.spec.section import Section
from tritonproof.tasks.codec import Codec, CodecWrapper, EncodedRow, Prediction, Random
from tritonproof.tasks.sample_text import SAMPLES, random_texts
from tritonproof.tasks.text.raw_text import TextCodec, text_ports
from tritonproof.tasks.text.supposed_tokens import supposed_inputs
from tritonproof.tasks.text.text_requests import TEXT, TEXT_PAIR, Texts
from tritonproof.tasks.text.token_task import TokenCodec, TokenTask
from tritonproof.tasks.text.tokens import IDS, MASK, TYPES
from tritonproof.tensors import Arrays, Signature

_FIRST = ("text", "sentence", "sentence1", "premise", "query", "question", "question1", "text1")
_SECOND = ("text_pair", "sentence2", "hypothesis", "passage", "document", "question2", "text2")
# This many rows keep their tokens, since each is looked at several times.
_REMEMBERED_ROWS = 1024
# A tokenizer with no limit states a huge one.
_NO_LIMIT = 1 << 30
LABEL = ("label", "labels", "class", "target")


class TextOptions(Section):
    """The `task_options` of a task that reads one text or a pair."""

    max_length: PositiveInt | None = None


@dataclass(frozen=True, slots=True)
class Text:
    """An example that is a text, or a pair of texts."""

    id: str
    # Or the words of one, for a task that labels words.
    text: str | tuple[str, ...]
    pair: str | None = None
    label: Any = None

    @property
    def labelled(self) -> bool:
        return self.label is not None

    @property
    def cluster(self) -> str:
        return self.text if isinstance(self.text, str) else " ".join(self.text)

    @property
    def summary(self) -> str:
        return " ‖ ".join(part[:200] for part in (self.cluster, self.pair) if part)


class TextTask(TokenTask):
    """Subclass this to add a task; docs/reference/tasks.md has one, and says what is public."""

    # Outputs of the model by name, with the axes that follow the batch.
    output_axes: ClassVar[Mapping[str, tuple[str | int, ...]]] = {"logits": ("labels",)}
    quality_metric = "accuracy"
    raw_inputs: tuple[str, ...] = (TEXT, TEXT_PAIR)
    # Whether the model is meant for pairs of texts.
    takes_pairs = False
    _options_class: ClassVar[type[TextOptions]] = TextOptions
    _text_codec_class: ClassVar[type[TextCodec]] = TextCodec
    columns: tuple[str, ...] = (*_FIRST, *_SECOND, *LABEL, "id")

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        self._settings = self._options(self._options_class)
        self._max_length = self._settings.max_length
        self._require_room(self._max_length)
        self.outputs = tuple(
            Port(name, "float", axes=(BATCH, *axes)) for name, axes in self.output_axes.items()
        )

    def predict(self, outputs: Arrays) -> Prediction:
        """Return the prediction for one example's outputs, with no batch axis and no padding."""
        return np.argmax(next(iter(outputs.values())), axis=-1).tolist()

    def measure(self, label: Any, prediction: Prediction) -> dict[str, float]:
        """Return metrics from 0 to 1. `label` is as the data has it."""
        return {"accuracy": float(str(label) == str(prediction))}

    def score(self, example: Text, prediction: Prediction) -> dict[str, float]:
        return self.measure(example.label, prediction)

    def read_examples(self, records: Iterable[Record]) -> Sequence[Text]:
        return spooled(self._example(record, number) for number, record in enumerate(records, 1))

    def sample_examples(self) -> Sequence[Text]:
        return self._sample("sentences", labelled=False)

    def generated_examples(self, count: int, random: Random) -> Sequence[Text]:
        texts = random_texts(count, random)
        return [Text(f"generated-{number}", text) for number, text in enumerate(texts, 1)]

    def input_ports(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        # An optional input under the task's own name is surely meant for a second text.
        wanted = self.takes_pairs or any(info.name == TEXT_PAIR for info in offered.inputs)
        return text_ports(offered, name_map, (TEXT, TEXT_PAIR), wanted) or self.inputs

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        layout = self.layout.within(self._spec.limits, binding.capacity)
        length = min(self._max_length or layout.max_length, layout.max_length)
        per_token = any(LENGTH in port.axes for port in binding.output_ports) or self._tags_tokens
        if TEXT in binding.inputs:
            return self._text_codec(binding, length, per_token)

        def encode(example: Text) -> list[tuple[Arrays, object]]:
            return [self._row(encoding) for encoding in self._tokenised(example, length)]

        return TokenCodec(layout, encode, self._predict_rows, per_token)

    def mistaken_inputs(self, codec: Codec, request: Arrays) -> Iterable[tuple[str, Arrays]]:
        while isinstance(codec, CodecWrapper):
            codec = codec.inner
        return supposed_inputs(codec, request, self._prompt) if isinstance(codec, TextCodec) else ()

    @property
    def _prompt(self) -> str:
        return ""

    @property
    def _tags_tokens(self) -> bool:
        return bool(self.classes and self.classes.per_token)

    @property
    def text_limit(self) -> int | None:
        """The tokens at which the model's library cuts a text, or None if it takes any length."""
        stated = self.tokenizer.model_max_length
        # The position table may be longer than what the model was trained on.
        limits = [self._max_length or (stated if stated < _NO_LIMIT else None)]
        if (getattr(self.checkpoint.config, "max_position_embeddings", None) or 0) > 0:
            limits.append(self.layout.max_length)
        return min(filter(None, limits), default=None)

    def text_row(self, row: Texts) -> tuple[Arrays, object]:
        """Return the model's inputs for one row of raw text, and what `predict` needs of it."""
        return self._row(self._tokenised(Text("", *row), self.text_limit)[0])

    def _text_codec(self, binding: Binding, length: int, per_token: bool) -> TextCodec:
        def texts_of(example: Text) -> list[Texts]:
            wanted = bool(example.pair) if codec.pair_is_optional else codec.pairs
            return [self._texts(self._with_pair(example, wanted))]

        are_ours = self._spec.data.source in (None, "generated")
        codec = self._text_codec_class(
            binding,
            self._spec.limits,
            self.tokenizer,
            self.layout,
            min(length, self.text_limit or length),
            texts_of,
            lru_cache(_REMEMBERED_ROWS)(partial(self._windows, binding)),
            self._predict_rows,
            server_pads=per_token,
            narrows_examples=are_ours,
            cuts_examples=are_ours and self._spec.server.protocol == "openai",
        )
        return codec

    def _windows(self, binding: Binding, row: Texts) -> list[tuple[Arrays, Any]]:
        """Return the model's rows for one row of raw text."""
        return [self.text_row(row)]

    def _with_pair(self, example: Text, wanted: bool) -> Text:
        """Fit a bundled example to the number of texts that the deployment takes."""
        if bool(example.pair) == wanted:
            return example
        if self._spec.data.source not in (None, "generated"):
            raise InputError(
                f"Example {example.id} has {'one text' if wanted else 'two texts'}, and the "
                f"deployment takes {'two' if wanted else 'one'}. Name the second text's column "
                f"with --column {TEXT_PAIR}=NAME, or its input with --name-map {TEXT_PAIR}=NAME."
            )
        return replace(example, pair=example.cluster if wanted else None)

    def _texts(self, example: Text) -> Texts:
        """Return the row of raw text that carries an example."""
        return example.cluster, example.pair

    def _example(self, record: Record, number: int) -> Text:
        # Beside a question, these name the second of a pair.
        questions, passages = ("question", "query"), ("text", "sentence")
        has_both = all(record.fields.keys() & names for names in (questions, passages))
        is_question = has_both and not record.find(*_SECOND)
        first, second = (questions, passages) if is_question else (_FIRST, _SECOND)
        pair = record.text(*second) if record.find(*second) else None
        return Text(record.identifier(number), record.text(*first), pair, self._label(record))

    def _label(self, record: Record) -> Any:
        return record.value(*LABEL)

    def _sample(self, name: str, labelled: bool) -> Sequence[Text]:
        records = read_json(SAMPLES / f"{name}.jsonl")
        return self.read_examples(
            record
            if labelled
            else Record({k: v for k, v in record.fields.items() if k not in LABEL}, record.where)
            for record in records
        )

    def _tokenised(self, example: Text, length: int | None) -> list[Any]:
        options = {"truncation": bool(length), "max_length": length, "return_token_type_ids": True}
        return [self.tokenizer(example.text, example.pair, **options)]

    def _row(self, encoding: Any) -> tuple[Arrays, object]:
        arrays = {IDS: np.array(encoding[IDS], np.int64)}
        arrays[MASK] = np.ones_like(arrays[IDS])
        if self.layout.type_count:
            arrays[TYPES] = np.array(encoding[TYPES], np.int64)
        return arrays, encoding

    def _predict_rows(
        self, example: Text, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Prediction:
        return self.predict(outputs[0])
