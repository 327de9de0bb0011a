"""Define extractive question answering: its options, its tensors and its codecs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from tritonproof.core.binding import BATCH, Binding, Port
from tritonproof.data.records import Record
from tritonproof.errors import InputError
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.spec import Spec
from tritonproof.spec.section import Section
from tritonproof.tasks.codec import Codec, EncodedRow, Random, stacked
from tritonproof.tasks.finishing.json_answers import answer_in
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
from tritonproof.tensors import FLOAT_TYPES, Arrays, Signature, as_text

# Text cut from the middle of a word can take a few more tokens than it did in place.
_RETOKENISING_SLACK = 8
_REMEMBERED_ROWS = 1024
_TRIALS = 8


class QuestionAnsweringOptions(Section):
    """These are the task's options, which docs/reference/question-answering.md describes."""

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
    raw_inputs = (QUESTION, CONTEXT)

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        self.options = self._options(QuestionAnsweringOptions)
        self._require_room(self.options.max_length)
        # Built here as well, so that windows with no room are refused before an export.
        self.splitter(self.layout)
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

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        options = self.options
        picker = SpanPicker(
            options.max_answer_length, options.null_threshold, options.allow_no_answer
        )
        layout = self.layout.within(self._spec.limits, binding.capacity)
        # With logits, each window's text is a row of its own, since a server's cut is its secret.
        by_window = START in binding.outputs or QUESTION not in binding.inputs
        # Where the deployment makes the windows, the limits do not change them.
        splitter = self.splitter(layout if by_window else self.layout)

        def encode(example: Question) -> list[tuple[Arrays, object]]:
            return [(w.arrays, w) for w in splitter.windows(example.question, example.context)]

        def predict(example: Question, rows: Sequence[EncodedRow], given: Sequence[Arrays]) -> str:
            if START not in binding.outputs:
                return answer_in(as_text(np.asarray(given[0][ANSWER])).item())
            return picker.answers([row.detail for row in rows], given, example.version_2)[0]

        if QUESTION not in binding.inputs:
            return TokenCodec(layout, encode, predict, per_token=True)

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
        is_ours = self._spec.interface == "raw" and not self._spec.golden_only
        if is_ours and self.abstains:
            must_abstain = True
        elif is_ours and must_abstain and options.allow_no_answer is None:
            raise self._spec.mistake(
                "data",
                "Some questions have no answer, and the export always gives one. Export it with "
                "--option allow_no_answer=true, or say false to keep it so.",
            )
        return QuestionCodec(
            binding,
            self._spec.limits,
            self.tokenizer,
            self.layout,
            min(splitter.length, layout.max_length),
            texts_of,
            tokenise,
            predict,
            server_pads=by_window,
            narrows_examples=self._spec.data.source in (None, "generated"),
            picker=picker,
            tie=binding.precision.near_tie,
            must_abstain=must_abstain,
        )

    @cached_property
    def abstains(self) -> bool:
        """Whether a raw export may say that there is no answer.

        No config records that a model was trained on SQuAD v2. Its name may, and else it shows when
        the model is asked about passages that have nothing to do with the questions.
        """
        if self.options.allow_no_answer is not None:
            return self.options.allow_no_answer
        if re.search(r"squad[-_ ]?v?2", Path(self.checkpoint.label).name.lower()):
            return True
        questions = list({each.context: each for each in sample_questions()}.values())[:_TRIALS]
        runner = TorchRunner(self.load, None, "fp32", "cpu")
        splitter = self.splitter(self.layout)
        picker = SpanPicker(self.options.max_answer_length, self.options.null_threshold)
        answers = []
        for asked, other in zip(questions, [*questions[1:], questions[0]], strict=True):
            window = splitter.windows(asked.question, other.context)[0]
            outputs = runner.run(stacked([window.arrays]))
            logits = {name: outputs[name][0] for name in (START, END)}
            answers += picker.answers([window], [logits], may_abstain=True)[:1]
        return 2 * answers.count("") >= len(answers)

    def score(self, example: Question, prediction: str) -> dict[str, float]:
        return score_answer(prediction, example.answers or (), example.version_2)

    def splitter(self, layout: TokenLayout) -> WindowSplitter:
        """Return what cuts a passage into windows that fit the layout."""
        length = min(self.options.max_length or USUAL_LENGTH, layout.max_length)
        return WindowSplitter(self.tokenizer, length, self.options.stride, bool(layout.type_count))
