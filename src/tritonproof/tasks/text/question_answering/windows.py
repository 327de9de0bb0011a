"""Cut a question and its context into overlapping windows of tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.errors import InputError
from tritonproof.tasks.text.tokens import IDS, MASK, TYPES
from tritonproof.tensors import Array, Arrays

USUAL_LENGTH = 384
USUAL_STRIDE = 128


@dataclass(frozen=True)
class ContextWindow:
    """This is one row for the model: the question with one stretch of its passage."""

    arrays: Arrays
    context: str
    # The position of the first context token, and the characters of each one from there on.
    first: int
    offsets: Array
    # The position whose logits stand for "no answer".
    null: int

    @property
    def size(self) -> int:
        return len(self.arrays[IDS])


class WindowSplitter:
    """This cuts passages into windows of at most `length` tokens, each with the question."""

    def __init__(self, tokenizer: Any, length: int, stride: int | None, typed: bool) -> None:
        """`stride` is the number of tokens that neighbouring windows share."""
        if not tokenizer.is_fast:
            raise InputError("Answers need character offsets. Use a fast tokenizer.")
        self._tokenizer = tokenizer
        self._typed = typed
        self.length = length
        self.stride = min(USUAL_STRIDE, length // 3) if stride is None else stride
        room = length - tokenizer.num_special_tokens_to_add(pair=True)
        # The question leaves room for at least a quarter of the rest to be new in each window.
        self.max_question = (room - self.stride) * 3 // 4
        if self.max_question < 1:
            raise InputError(
                f"Windows of {length} tokens with a stride of {self.stride} leave no room for "
                "text. Raise 'task_options.max_length' or lower 'task_options.stride'."
            )

    def windows(self, question: str, context: str, slack: int = 0) -> list[ContextWindow]:
        """Return the windows of a passage. If there are several, each leaves `slack` unused."""
        [whole] = self._tokenizer(question, context, verbose=False).encodings
        encodings = [whole]
        if len(whole) > self.length:
            encodings = self._split(question, context, slack)
        return [self._window(encoding, context) for encoding in encodings]

    def _split(self, question: str, context: str, slack: int) -> list[Any]:
        """Cut the passage with the tokenizer's own overflow, as transformers' examples do."""
        asked = self._tokenizer(question, add_special_tokens=False, verbose=False).encodings[0]
        if len(asked) > self.max_question:
            question = question[: asked.offsets[self.max_question - 1][1]]
        [whole] = self._tokenizer(question, context, verbose=False).encodings
        if len(whole) <= self.length:
            return [whole]
        frame = len(whole) - whole.sequence_ids.count(1)
        return list(
            self._tokenizer(
                question,
                context,
                truncation="only_second",
                max_length=max(self.length - slack, frame + self.stride + 1),
                stride=self.stride,
                return_overflowing_tokens=True,
            ).encodings
        )

    def _window(self, encoding: Any, context: str) -> ContextWindow:
        ids = np.array(encoding.ids, np.int64)
        arrays = {IDS: ids, MASK: np.ones_like(ids)}
        if self._typed:
            arrays[TYPES] = np.array(encoding.type_ids, np.int64)
        shown = [token for token, part in enumerate(encoding.sequence_ids) if part == 1]
        offsets = np.array(encoding.offsets, np.int64)[shown]
        null = int(np.argmax(ids == self._tokenizer.cls_token_id))
        return ContextWindow(arrays, context, min(shown, default=0), offsets, null)
