"""Turn start and end logits into an answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tritonproof.tasks.text.question_answering.windows import ContextWindow
from tritonproof.tensors import Array, Arrays

START = "start_logits"
END = "end_logits"
_MAX_TIES = 32


@dataclass(frozen=True)
class SpanPicker:
    """This picks the span of the passage that the logits score highest, or no answer."""

    max_answer_length: int
    # "No answer" wins when its score passes the best span's by more than this.
    null_threshold: float
    # Overrides what the data says of whether "no answer" is a valid reply.
    allow_no_answer: bool | None = None

    def answers(
        self,
        windows: Sequence[ContextWindow],
        outputs: Sequence[Arrays],
        may_abstain: bool,
        tie: float = 0.0,
    ) -> list[str]:
        """Return the best answer across windows, and then any that score within `tie` of it."""
        candidates = self.ranked(windows, outputs, may_abstain, tie)
        return [text for score, text in candidates if not score < candidates[0][0] - tie]

    def ranked(
        self,
        windows: Sequence[ContextWindow],
        outputs: Sequence[Arrays],
        may_abstain: bool,
        tie: float = 0.0,
    ) -> list[tuple[float, str]]:
        """Return the best answers of each window with their scores, the very best first."""
        candidates = []
        for window, logits in zip(windows, outputs, strict=True):
            scores = self._span_scores(window, logits)
            if scores.size:
                near = np.argwhere(scores >= scores.max() - tie).tolist()
                for start, extra in sorted(near, key=lambda at: -scores[*at])[:_MAX_TIES]:
                    characters = slice(window.offsets[start, 0], window.offsets[start + extra, 1])
                    candidates.append((float(scores[start, extra]), window.context[characters]))
        if self.allow_no_answer is not None:
            may_abstain = self.allow_no_answer
        if may_abstain or not candidates:
            # One window that holds the answer is enough, so the least sure of "none" counts.
            null = min(
                float(logits[START][window.null]) + float(logits[END][window.null])
                for window, logits in zip(windows, outputs, strict=True)
            )
            candidates.append((null - self.null_threshold, ""))
        return sorted(candidates, key=lambda candidate: -candidate[0])

    def _span_scores(self, window: ContextWindow, logits: Arrays) -> Array:
        """Score each span inside the context, indexed by [first token, further tokens]."""
        inside = slice(window.first, window.first + len(window.offsets))
        starts, ends = (logits[name][inside].astype(np.float64) for name in (START, END))
        if not len(starts):
            return starts
        longest = min(self.max_answer_length, len(ends))
        ends = np.concatenate([ends, np.full(longest - 1, -np.inf)])
        return starts[:, None] + sliding_window_view(ends, longest)
