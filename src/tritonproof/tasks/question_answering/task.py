"""The task itself: its options, its tensors, and the form that suits a deployment."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from tritonproof.data.records import Record
from tritonproof.runners.binding import Binding, Port
from tritonproof.spec import Spec
from tritonproof.spec.section import Section, parse_section
from tritonproof.tasks.base import Form, Random
from tritonproof.tasks.checkpoint import Checkpoint
from tritonproof.tasks.plain_tokenizer import build_tokenizer
from tritonproof.tasks.question_answering import examples
from tritonproof.tasks.question_answering.examples import Question
from tritonproof.tasks.question_answering.scoring import score_answer
from tritonproof.tasks.question_answering.spans import END, START, SpanPicker
from tritonproof.tasks.question_answering.text_form import ANSWER, CONTEXT, QUESTION, TextForm
from tritonproof.tasks.question_answering.token_form import TokenForm
from tritonproof.tasks.question_answering.windows import USUAL_LENGTH, Windower
from tritonproof.tasks.token_probes import TokenSpace
from tritonproof.tasks.tokens import MASK, TokenLayout
from tritonproof.tensors import Arrays, Signature


class Options(Section):
    max_length: PositiveInt | None = None
    stride: NonNegativeInt | None = None
    max_answer_length: PositiveInt = 30
    null_threshold: float = 0.0
    # Whether "no answer" is a valid reply. Unset, the data decides.
    allow_no_answer: bool | None = None


class QuestionAnswering:
    name: ClassVar[str] = "question-answering"
    auto_class: ClassVar[str] = "AutoModelForQuestionAnswering"
    architecture_suffix: ClassVar[str] = "ForQuestionAnswering"
    quality_metric: ClassVar[str] = "f1"
    axes: ClassVar[tuple[str, ...]] = ("batch", "length")

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        self._spec = spec
        self._options = parse_section(Options, spec.task_options, spec.origin, ("task_options",))
        self._data_is_version_2 = False
        self.checkpoint = checkpoint
        config, skeleton = checkpoint.config, checkpoint.skeleton(self.auto_class)
        self._tokenizer = checkpoint.tokenizer()
        if self._tokenizer is None:
            pad_id = getattr(config, "pad_token_id", None) or 0
            self._tokenizer = build_tokenizer(examples.sample_text(), config.vocab_size, pad_id)
        self._layout = TokenLayout.of(skeleton, self._tokenizer)
        if (self._options.max_length or 0) > self._layout.max_length:
            raise spec.mistake(
                "task_options.max_length",
                f"the model takes at most {self._layout.max_length} tokens. Lower max_length.",
            )
        # Built here as well, so that windows with no room are refused before an export.
        self._windower(self._layout)
        self.inputs = self._layout.ports
        self.outputs: tuple[Port, ...] = (Port(START, "float"), Port(END, "float"))

    def export_example(self) -> Arrays:
        # Axes of distinct sizes and some padding, so that the tracer assumes nothing of either.
        example = TokenSpace(self._layout, np.random.default_rng(0)).batch(3, 7)
        example[MASK][0, -2:] = 0
        return example

    def read_examples(self, records: Iterable[Record]) -> Sequence[Question]:
        questions = examples.read_questions(records)
        self._data_is_version_2 = any(question.version_2 for question in questions)
        return questions

    def sample_examples(self) -> Sequence[Question]:
        return examples.sample_questions()

    def generated_examples(self, count: int, random: Random) -> Sequence[Question]:
        return examples.generated_questions(count, random)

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

    def form(self, binding: Binding) -> Form:
        options, limits, capacity = self._options, self._spec.limits, binding.capacity
        if limits.max_batch_size and not capacity.fixed_rows:
            capacity = replace(capacity, max_rows=min(capacity.max_rows, limits.max_batch_size))
        picker = SpanPicker(
            options.max_answer_length, options.null_threshold, options.allow_no_answer
        )
        layout = self._layout.within(limits, capacity)
        if QUESTION not in binding.inputs:
            return TokenForm(layout, self._windower(layout), picker)
        outputs, precision = tuple(binding.outputs), self._spec.precision or binding.precision
        return TextForm(
            self._layout,
            self._windower(layout),
            picker,
            capacity,
            outputs,
            precision,
            must_abstain=self._data_is_version_2,
            unbounded=not limits.max_length,
        )

    def score(self, example: Question, prediction: str) -> dict[str, float]:
        return score_answer(prediction, example.answers or (), example.version_2)

    def _windower(self, layout: TokenLayout) -> Windower:
        length = min(self._options.max_length or USUAL_LENGTH, layout.max_length)
        return Windower(self._tokenizer, length, self._options.stride, bool(layout.type_count))
