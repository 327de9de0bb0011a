"""A deployment that takes a question and its context as text, and gives logits or the answer."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.tasks.text.question_answering.spans import END, START, SpanPicker
from tritonproof.tasks.text.question_answering.windows import ContextWindow
from tritonproof.tasks.text.raw_text import TextCodec
from tritonproof.tensors import Arrays, alternatives_of

QUESTION = "question"
CONTEXT = "context"
ANSWER = "answer"
# The sum of the answer's two logits.
SPAN_LOGIT = "span_logit"


@dataclass(kw_only=True)
class QuestionCodec(TextCodec):
    """Each row's `detail` is its window. If only the answer comes back, it may have several."""

    picker: SpanPicker
    # Answers whose scores are this close may rightly come out in either order.
    tie: float
    # Whether the user's data calls for "no answer". If not, a server may or may not give it.
    must_abstain: bool

    @property
    def cuts_long_text(self) -> bool:
        # A deployment that gives logits is sent each window as a row of its own.
        return super().cuts_long_text and START not in self.binding.outputs

    @property
    def cuts_both(self) -> bool:
        return False

    def adapt(self, runner: Runner) -> Runner:
        def run(inputs: Arrays) -> Arrays:
            logits = runner.run(self.prepare(inputs))
            outputs = {name: logits[name] for name in (START, END) if name in self.binding.outputs}
            if ANSWER not in self.binding.outputs:
                return outputs
            each = ({START: s, END: e} for s, e in zip(logits[START], logits[END], strict=True))
            by_row = ([window for _, window in self.tokenise(row)] for row in self.rows_in(inputs))
            rows = [(own, [next(each) for _ in own]) for own in by_row]
            answers = [self._right_answers(*row) for row in rows]
            # With no bound on a near-tie, any answer is right, and JSON's null says so.
            listed = answers if math.isfinite(self.tie) else [None] * len(answers)
            if SPAN_LOGIT in self.binding.outputs:
                best = [self.picker.ranked(*row, self.must_abstain)[0][0] for row in rows]
                outputs[SPAN_LOGIT] = np.array(best, logits[START].dtype)
            return outputs | {
                ANSWER: np.array([texts[0] for texts in answers]),
                alternatives_of(ANSWER): np.array([json.dumps(texts) for texts in listed]),
            }

        return FunctionRunner(run)

    def _right_answers(self, windows: Sequence[ContextWindow], logits: list[Arrays]) -> list[str]:
        choices = (True,) if self.must_abstain else (False, True)
        tie = self.tie if math.isfinite(self.tie) else 0.0
        return [
            text
            for abstain in choices
            for text in self.picker.answers(windows, logits, abstain, tie)
        ]
