"""Define extractive question answering: its options, its tensors and its codecs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from tritonproof.data.records import Record
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.runners.binding import Binding, Port
from tritonproof.spec import Spec
from tritonproof.spec.section import Section
from tritonproof.tasks.codec import Codec, EncodedRow, Random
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
    RawTextCodec,
)
from tritonproof.tasks.text.question_answering.scoring import score_answer
from tritonproof.tasks.text.question_answering.spans import END, START, SpanPicker
from tritonproof.tasks.text.question_answering.windows import USUAL_LENGTH, WindowSplitter
from tritonproof.tasks.text.token_task import TokenCodec, TokenTask
from tritonproof.tasks.text.tokens import TokenLayout
from tritonproof.tensors import Arrays, Signature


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

    def ports(
        self, offered: Signature, name_map: Mapping[str, str]
    ) -> tuple[Sequence[Port], Sequence[Port]]:
        if not any(info.datatype == "BYTES" and not info.optional for info in offered.inputs):
            return self.inputs, self.outputs
        names = {info.name.lower() for info in offered.outputs} | {*name_map, *name_map.values()}
        no_text_out = all(info.datatype != "BYTES" for info in offered.outputs)
        outputs = list(self.outputs) if START in names or no_text_out else []
        if ANSWER in names or not outputs:
            outputs.append(Port(ANSWER, "text"))
        return (Port(QUESTION, "text"), Port(CONTEXT, "text")), outputs

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        options = self._settings
        limits = self._spec.limits
        picker = SpanPicker(
            options.max_answer_length, options.null_threshold, options.allow_no_answer
        )
        layout = self._layout.within(limits, binding.capacity)
        if QUESTION not in binding.inputs:
            splitter = self._splitter(layout)

            def encode(example: Question) -> list[tuple[Arrays, object]]:
                return [(w.arrays, w) for w in splitter.windows(example.question, example.context)]

            def predict(
                example: Question, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
            ) -> str:
                return picker.answers([row.detail for row in rows], outputs, example.version_2)[0]

            return TokenCodec(layout, encode, predict, per_token=True)
        outputs = tuple(binding.outputs)
        precision = self._spec.precision or binding.precision
        return RawTextCodec(
            self._layout,
            self._splitter(layout),
            picker,
            layout.capacity,
            outputs,
            precision,
            must_abstain=any(question.version_2 for question in examples),
            unbounded=not limits.max_length,
        )

    def score(self, example: Question, prediction: str) -> dict[str, float]:
        return score_answer(prediction, example.answers or (), example.version_2)

    def _splitter(self, layout: TokenLayout) -> WindowSplitter:
        length = min(self._settings.max_length or USUAL_LENGTH, layout.max_length)
        return WindowSplitter(
            self._tokenizer, length, self._settings.stride, bool(layout.type_count)
        )
