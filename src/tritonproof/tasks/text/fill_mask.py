"""Fill in the masked word of a text."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, LENGTH, Binding, Port
from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.data.records import Record
from tritonproof.errors import InputError, RequestFailed
from tritonproof.models import pipelines
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.spec import Spec
from tritonproof.tasks.codec import Codec, EncodedRow
from tritonproof.tasks.text.raw_text import TextCodec
from tritonproof.tasks.text.text_requests import Texts
from tritonproof.tasks.text.text_task import LABEL, Text, TextTask
from tritonproof.tasks.text.tokens import IDS
from tritonproof.tensors import Arrays, Signature, alternatives_of, as_text

_BEST = Port("label", "text", axes=(BATCH,), reading="label|token|word")
_SCORE = Port("score", "float", axes=(BATCH,), reading="score|prob")
_ANY_MASK = re.compile(r"\[MASK\]|<mask>")


class MaskFilling(TextTask):
    """This is the task of a masked language model. A text with no mask gets one in its middle."""

    name = "fill-mask"
    auto_class = "AutoModelForMaskedLM"
    architecture_suffixes = ("ForMaskedLM",)

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        self.mask = self.tokenizer.mask_token or self.tokenizer.unk_token
        if not self.mask:
            raise spec.mistake(
                "tokenizer", "The tokenizer has no mask token. Name the model's own."
            )
        self.layout = replace(self.layout, values_per_token=self.layout.vocabulary)
        self.outputs = (Port("logits", "float", axes=(BATCH, LENGTH, self.layout.vocabulary)),)

    def output_ports(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        if self.input_ports(offered, name_map) is self.inputs:
            return self.outputs
        ports = self.with_finished(_BEST, self.outputs, offered, name_map)
        has_score = ports[0].name == _BEST.name and any(i.name == "score" for i in offered.outputs)
        return [*ports, _SCORE] if has_score else ports

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        codec = super().codec(binding, examples)
        if _BEST.name not in binding.outputs:
            return codec
        settings = {field.name: getattr(codec, field.name) for field in fields(TextCodec)}
        return _FilledCodec(**settings, task=self)

    def measure(self, label: Any, prediction: str) -> dict[str, float]:
        return {"accuracy": float(str(label).strip().casefold() == prediction.casefold())}

    @cached_property
    def mask_id(self) -> int:
        """The id of the mask token."""
        return int(self.tokenizer.convert_tokens_to_ids(self.mask))

    @cached_property
    def spellings(self) -> list[str]:
        """The text of each token, by its id."""
        return self.tokenizer.batch_decode([[n] for n in range(self.layout.vocabulary)])

    def _example(self, record: Record, number: int) -> Text:
        example = super()._example(record, number)
        if _ANY_MASK.search(example.cluster) or self.mask in example.cluster:
            return replace(example, label=record.value(*LABEL))
        word = self._middle_word(example.cluster)
        return replace(example, label=word[0] if word else None)

    def _masked(self, text: str) -> str:
        text = _ANY_MASK.sub(lambda _: self.mask, text)
        if self.mask in text:
            return text
        word = self._middle_word(text)
        return text[: word.start()] + self.mask + text[word.end() :] if word else self.mask + text

    def _middle_word(self, text: str) -> re.Match[str] | None:
        """Find the middle one of the words that the model takes."""
        words = list(re.finditer(r"\w+", text))
        while words[1:] and not self._takes_whole(text[: words[len(words) // 2].end()]):
            words = words[: len(words) // 2]
        return words[len(words) // 2] if words else None

    def _takes_whole(self, text: str) -> bool:
        return len(self.tokenizer(text, verbose=False)[IDS]) < (self.text_limit or math.inf)

    def _tokenised(self, example: Text, length: int | None) -> list[Any]:
        # An example with no id is a row of a request, which is tokenised as it was sent.
        text = self._masked(example.cluster) if example.id else example.text
        return super()._tokenised(replace(example, text=text), length)

    def _texts(self, example: Text) -> Texts:
        row = (self._masked(example.cluster), example.pair)
        if self.mask_id not in self.text_row(row)[0][IDS]:
            raise InputError(
                f"The mask of example {example.id} is past the {self.text_limit} tokens that the "
                "model takes. Shorten the text before it."
            )
        return row

    def _predict_rows(
        self, example: Text, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> str:
        if _BEST.name in outputs[0]:
            return str(as_text(np.asarray(outputs[0][_BEST.name])).item()).strip()
        places = np.flatnonzero(np.equal(rows[0].detail[IDS], self.mask_id))
        best = (self.spellings[outputs[0]["logits"][place].argmax()] for place in places[:1])
        return next(best, "").strip()


@dataclass(kw_only=True)
class _FilledCodec(TextCodec):
    """Speaks to a deployment that answers with the best token for each text's first mask."""

    task: MaskFilling

    def within_limits(self, row: Texts) -> Texts:
        text = row[0] if self.task.mask in row[0] else f"{self.task.mask} {row[0]}"
        return super().within_limits((text, row[1]))

    def adapt(self, runner: Runner) -> Runner:
        names = np.array(self.task.spellings)
        tie = self.binding.precision.near_tie

        def run(inputs: Arrays) -> Arrays:
            own = self.prepare(inputs)
            masked = own[IDS] == self.task.mask_id
            if not masked.any(axis=1).all():
                raise RequestFailed("the text has no mask among the tokens that the model takes")
            outputs = runner.run(own)
            rows = zip(own[IDS], outputs["logits"], strict=True)
            best = [pipelines.filled_mask(self.tokenizer, *row) for row in rows]
            logits = outputs["logits"][np.arange(len(masked)), masked.argmax(axis=1)]
            near = (names[row >= row.max() - tie].tolist() for row in logits)
            made = outputs | {
                _BEST.name: np.array([each["token_str"] for each in best]),
                _SCORE.name: np.array([each["score"] for each in best]),
            }
            ties = ["null" if np.isinf(tie) else json.dumps(each) for each in near]
            given = {name: made[name] for name in self.binding.outputs}
            return given | {alternatives_of(_BEST.name): np.array(ties)}

        return FunctionRunner(run)
