"""Define extractive question answering: its options, its tensors and its codecs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from tritonproof.core.binding import BATCH, Binding, Port
from tritonproof.data.records import Record
from tritonproof.errors import InputError
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.processing.answers import PickAnswer, SplitPassage
from tritonproof.spec import Spec
from tritonproof.spec.section import Section
from tritonproof.tasks.codec import Codec, EncodedRow, Random
from tritonproof.tasks.finishing.items import answer_in
from tritonproof.tasks.raw_interface import Postprocessing, Preprocessing, column
from tritonproof.tasks.text.question_answering.examples import (
    COLUMNS,
    Question,
    generated_questions,
    read_questions,
    sample_questions,
)
from tritonproof.tasks.text.question_answering.raw_text import (
    ANSWER,
    CONTEXT,
    QUESTION,
    SPAN_LOGIT,
    QuestionCodec,
)
from tritonproof.tasks.text.question_answering.scoring import score_answer
from tritonproof.tasks.text.question_answering.spans import END, START, SpanPicker
from tritonproof.tasks.text.question_answering.windows import USUAL_LENGTH, WindowSplitter
from tritonproof.tasks.text.raw_text import text_ports
from tritonproof.tasks.text.text_requests import Texts
from tritonproof.tasks.text.token_task import TokenCodec, TokenTask
from tritonproof.tasks.text.tokens import TokenLayout
from tritonproof.tensors import DYNAMIC, FLOAT_TYPES, Arrays, Signature, as_text

# Text cut from the middle of a word can take a few more tokens than it did in place.
_RETOKENISING_SLACK = 8
_REMEMBERED_ROWS = 1024
# The most windows that an export makes of one request.
_MAX_WINDOWS = 64


class QuestionAnsweringOptions(Section):
    """These are the task's options, which docs/question-answering.md describes."""

    max_length: PositiveInt | None = None
    stride: NonNegativeInt | None = None
    max_answer_length: PositiveInt = 30
    null_threshold: float = 0.0
    # Whether "no answer" is a valid reply. Unset, the data decides.
    allow_no_answer: bool | None = None


class QuestionAnswering(TokenTask):
    """This is the task of finding an answer in a passage, served on token ids or on raw text."""

    name = "question-answering"
    auto_class = "AutoModelForQuestionAnswering"
    architecture_suffixes = ("ForQuestionAnswering",)
    quality_metric = "f1"
    columns = COLUMNS

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        self._settings = self._options(QuestionAnsweringOptions)
        self._require_room(self._settings.max_length)
        # Built here as well, so that windows with no room are refused before an export.
        self._splitter(self._layout)
        self.outputs = (Port(START, "float"), Port(END, "float"))

    def read_examples(self, records: Iterable[Record]) -> Sequence[Question]:
        return read_questions(records)

    def sample_examples(self) -> Sequence[Question]:
        return sample_questions()

    def generated_examples(self, count: int, random: Random) -> Sequence[Question]:
        return generated_questions(count, random)

    def input_ports(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        ports = text_ports(offered, name_map, (QUESTION, CONTEXT), wants_pair=True)
        if len(ports) == 1 and len(ports[0].axes) == 1:
            raise InputError(
                f"The deployment takes one text, '{ports[0].served}', and the task has a question "
                "and a context. Check --task, or give recorded requests and a callable reference."
            )
        return ports or self.inputs

    def output_ports(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        def recognised(port: Port, word: str, texts: bool) -> Port:
            types = ("BYTES",) if texts else FLOAT_TYPES
            kind = [info.name for info in offered.outputs if info.datatype in types]
            found = [name for name in kind if word in name.lower()] or (kind if texts else [])
            is_mapped = bool({*found, port.name} & {*name_map, *name_map.values()})
            return replace(port, served=found[0] if len(found) == 1 and not is_mapped else None)

        start, end = self.outputs
        logits = [recognised(start, "start", False), recognised(end, "end", False)]
        takes_text = self.input_ports(offered, name_map)[0].kind == "text"
        if not (takes_text and any(info.datatype == "BYTES" for info in offered.outputs)):
            return logits
        mapped = {*name_map, *name_map.values()}
        has_logits = logits[0].served or START in mapped
        answer = recognised(Port(ANSWER, "text", axes=(BATCH,)), ANSWER, True)
        names = {info.name.lower() for info in offered.outputs} | mapped
        if has_logits:
            return [*logits, answer] if ANSWER in names else logits
        score = Port(SPAN_LOGIT, "float", axes=(BATCH,), reading=SPAN_LOGIT)
        return [answer, score] if SPAN_LOGIT in names else [answer]

    def preprocessing(self) -> Preprocessing:
        limits = self._spec.limits
        splitter = self._splitter(self._layout.within(limits, self._layout.capacity))
        extras = [column("offsets", "INT64", DYNAMIC, 2), column("passage")]
        extras += [column("owner", "INT64"), column("null_position", "INT64")]
        inputs = [column(QUESTION), column(CONTEXT)]
        script = SplitPassage(
            self._tokenizer_definition(),
            self._layout.pad_id,
            self._tokenizer.cls_token_id,
            splitter.length,
            splitter.stride,
            splitter.max_question,
            _MAX_WINDOWS,
        )
        return Preprocessing(script, inputs, ["tokenizers"], extras, max_network_rows=_MAX_WINDOWS)

    def postprocessing(self) -> Postprocessing:
        options = self._settings
        if options.allow_no_answer is None:
            self.checkpoint.warnings.append(
                "The export always gives an answer. For a model that was trained on SQuAD v2, "
                "give --option allow_no_answer=true."
            )
        may_abstain = bool(options.allow_no_answer)
        script = PickAnswer(options.max_answer_length, may_abstain, options.null_threshold)
        # With windows, the network has other rows than the request, so only the score can show.
        outputs = [column(ANSWER), column(SPAN_LOGIT, "FP32")]
        return Postprocessing(script, outputs, ["tokenizers"], hides_errors=False)

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        options = self._settings
        picker = SpanPicker(
            options.max_answer_length, options.null_threshold, options.allow_no_answer
        )
        layout = self._layout.within(self._spec.limits, binding.capacity)
        splitter = self._splitter(layout)

        def encode(example: Question) -> list[tuple[Arrays, object]]:
            return [(w.arrays, w) for w in splitter.windows(example.question, example.context)]

        def predict(example: Question, rows: Sequence[EncodedRow], given: Sequence[Arrays]) -> str:
            if START not in binding.outputs:
                return answer_in(as_text(np.asarray(given[0][ANSWER])).item())
            return picker.answers([row.detail for row in rows], given, example.version_2)[0]

        if QUESTION not in binding.inputs:
            return TokenCodec(layout, encode, predict, per_token=True)
        # With logits, each window's text is a row of its own, since a server's cut is its secret.
        by_window = START in binding.outputs

        @lru_cache(_REMEMBERED_ROWS)
        def tokenise(row: Texts) -> list[tuple[Arrays, Any]]:
            windows = splitter.windows(row[0], row[1] or "")
            sent = windows[:1] if by_window else windows
            return [(window.arrays, window) for window in sent]

        def texts_of(example: Question) -> list[Texts]:
            windows = splitter.windows(example.question, example.context, _RETOKENISING_SLACK)
            if not by_window or len(windows) == 1:
                return [(example.question, example.context)]
            pieces = (example.context[w.offsets[0, 0] : w.offsets[-1, 1]] for w in windows)
            return [(example.question, piece) for piece in pieces]

        is_bundled = self._spec.data.source is None
        must_abstain = not is_bundled and any(question.version_2 for question in examples)
        if must_abstain and self._spec.interface == "raw" and options.allow_no_answer is None:
            raise self._spec.mistake(
                "data",
                "Some questions have no answer, and the export always gives one. Export it with "
                "--option allow_no_answer=true, or say false to keep it so.",
            )
        return QuestionCodec(
            binding,
            self._spec.limits,
            self._tokenizer,
            self._layout,
            splitter.length,
            texts_of,
            tokenise,
            predict,
            server_pads=by_window,
            picker=picker,
            tie=binding.precision.near_tie,
            must_abstain=must_abstain,
        )

    def score(self, example: Question, prediction: str) -> dict[str, float]:
        return score_answer(prediction, example.answers or (), example.version_2)

    def _splitter(self, layout: TokenLayout) -> WindowSplitter:
        length = min(self._settings.max_length or USUAL_LENGTH, layout.max_length)
        return WindowSplitter(
            self._tokenizer, length, self._settings.stride, bool(layout.type_count)
        )
