"""Cut a question and its context into overlapping windows of tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.errors import InputError
from tritonproof.processing.answers import window_positions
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
        encoding = self._tokenizer(
            question,
            context,
            return_offsets_mapping=True,
            return_token_type_ids=True,
            verbose=False,
        )
        columns = {
            IDS: np.array(encoding[IDS], np.int64),
            MASK: np.ones(len(encoding[IDS]), np.int64),
        }
        if self._typed:
            columns[TYPES] = np.array(encoding[TYPES], np.int64)
        offsets = np.array(encoding["offset_mapping"], np.int64)
        parts = encoding.sequence_ids()
        cuts = window_positions(parts, self.length, self.stride, self.max_question, slack)
        windows = []
        for positions, shown in cuts:
            arrays = {name: column[positions] for name, column in columns.items()}
            first = int(np.searchsorted(positions, shown[0])) if len(shown) else 0
            null = int(np.argmax(arrays[IDS] == self._tokenizer.cls_token_id))
            windows.append(ContextWindow(arrays, context, first, offsets[shown], null))
        return windows
