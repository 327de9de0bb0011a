"""Edits of a row of token ids: its length, and the ids in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tritonproof.tasks.edits.base import Edit, Editor, Measure
from tritonproof.tasks.text.token_probes import TokenSpace
from tritonproof.tasks.text.tokens import IDS, MASK, TokenLayout
from tritonproof.tensors import Arrays

_SHORT = 8
_USUAL_LENGTH = 2048


@dataclass(frozen=True)
class TokenEditor(Editor):
    """Draws short rows of its own, since an example may cost a hundred times as much."""

    layout: TokenLayout
    space: TokenSpace

    def measures(self) -> Sequence[Measure]:
        layout = self.layout
        least = max(layout.min_length, layout.least_tokens)
        return [Measure("tokens", self._row, least, _USUAL_LENGTH, layout.max_length)]

    def for_value(self, value: float) -> Iterator[Edit]:
        reserved = (self.layout.pad_id, self.layout.end_id)
        if isinstance(value, int):
            for each in (value, value - 1, value + 1):
                if 0 <= each < self.layout.vocabulary and each not in reserved:
                    yield Edit(f"token id {each}", partial(self._holding, each), 1)

    def _row(self, length: int, _: Arrays) -> Arrays:
        return self.space.batch(1, length)

    def _holding(self, token: int, _: Arrays) -> Arrays | None:
        row = self.space.batch(1, _SHORT)
        real = row[MASK][0].nonzero()[0]
        if len(real) < 2:
            return None
        row[IDS][0, real[(len(real) - 1) // 2]] = token
        return row
