"""Scripts that cut a passage into windows for a question, and pick the answer from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .script import Tensors, read_texts, text_column
from .text import open_tokenizer, padded


def window_positions(
    sequence_ids: Sequence[int | None], length: int, stride: int, max_question: int
) -> Iterator[tuple[Any, Any]]:
    """Yield the positions of each window's tokens, and those among them that are the passage's.

    `sequence_ids` is 0 for the question, 1 for the passage, and None for a special token.
    Neighbouring windows share `stride` tokens.
    """
    part = np.array([-1 if index is None else index for index in sequence_ids])
    asked = np.flatnonzero(part == 0)[: max_question if len(part) > length else None]
    passage = np.flatnonzero(part == 1)
    frame = np.union1d(np.flatnonzero(part < 0), asked)
    span = length - len(frame)
    for start in range(0, max(len(passage) - stride, 1), max(span - stride, 1)):
        shown = passage[start : start + span]
        yield np.union1d(frame, shown), shown
        if start + span >= len(passage):
            return


@dataclass
class SplitPassage:
    """Turns each `question` and `context` into one or more rows of token ids."""

    tokenizer: str
    pad_id: int
    # The token whose logits stand for "no answer".
    null_id: int | None
    length: int
    stride: int
    max_question: int
    max_windows: int

    def __post_init__(self) -> None:
        self._tokenizer = open_tokenizer(self.tokenizer)

    def __call__(self, tensors: Tensors) -> Tensors:
        pairs = zip(read_texts(tensors["question"]), read_texts(tensors["context"]), strict=True)
        rows = [row for number, pair in enumerate(pairs) for row in self._windows(number, *pair)]
        if len(rows) > self.max_windows:
            raise ValueError(
                f"its contexts make {len(rows)} windows of {self.length} tokens, and the limit is "
                f"{self.max_windows}. Send fewer or shorter ones"
            )
        ids, types, offsets, owners, contexts = zip(*rows, strict=True)
        return {
            "input_ids": padded(ids, self.pad_id),
            "attention_mask": padded([np.ones_like(row) for row in ids]),
            "token_type_ids": padded(types),
            "offsets": padded(offsets, -1),
            "owner": np.array(owners)[:, None],
            "null_position": np.array([[np.argmax(row == self.null_id)] for row in ids]),
            "passage": text_column(contexts),
        }

    def _windows(self, number: int, question: str, context: str) -> Iterator[tuple[Any, ...]]:
        whole = self._tokenizer.encode(question, context or None)
        ids, types, offsets = map(np.array, (whole.ids, whole.type_ids, whole.offsets))
        cuts = window_positions(whole.sequence_ids, self.length, self.stride, self.max_question)
        for positions, shown in cuts:
            places = np.where(np.isin(positions, shown)[:, None], offsets[positions], -1)
            yield ids[positions], types[positions], places, number, context


@dataclass
class PickAnswer:
    """Gives the best span across each question's windows, and the sum of its two logits."""

    max_answer_length: int
    allow_no_answer: bool
    # "No answer" wins when its score passes the best span's by more than this.
    null_threshold: float

    def __call__(self, tensors: Tensors) -> Tensors:
        owners = tensors["owner"].ravel()
        best = [self._best(tensors, np.flatnonzero(owners == each)) for each in np.unique(owners)]
        return {
            "answer": text_column(text for _, text in best),
            "span_logit": np.array([[score] for score, _ in best]),
        }

    def _best(self, tensors: Tensors, windows: Any) -> tuple[float, str]:
        candidates = []
        nulls = []
        for window in windows:
            starts, ends = (tensors[f"{e}_logits"][window].astype(float) for e in ("start", "end"))
            null = tensors["null_position"][window, 0]
            nulls.append(starts[null] + ends[null])
            offsets = tensors["offsets"][window]
            inside = np.flatnonzero(offsets[:, 0] >= 0)
            if len(inside):
                further = inside - inside[:, None]
                scores = starts[inside, None] + ends[inside]
                scores[(further < 0) | (further >= self.max_answer_length)] = -np.inf
                first, last = inside[list(np.unravel_index(scores.argmax(), scores.shape))]
                passage = tensors["passage"][window, 0].decode()
                candidates.append((scores.max(), passage[offsets[first, 0] : offsets[last, 1]]))
        if self.allow_no_answer or not candidates:
            candidates.append((min(nulls) - self.null_threshold, ""))
        return max(candidates, key=lambda candidate: candidate[0])
