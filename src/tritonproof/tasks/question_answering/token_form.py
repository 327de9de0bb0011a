"""A deployment that takes token ids and returns logits."""

from collections.abc import Callable, Sequence

from tritonproof.runners import Runner
from tritonproof.tasks import tokens
from tritonproof.tasks.base import InputSpace, Random, Row, Traits
from tritonproof.tasks.question_answering.examples import Question
from tritonproof.tasks.question_answering.spans import SpanPicker
from tritonproof.tasks.question_answering.windows import Windower
from tritonproof.tasks.token_probes import TokenSpace
from tritonproof.tensors import Array, Arrays


class TokenForm:
    server_pads = False

    def __init__(self, layout: tokens.TokenLayout, windower: Windower, picker: SpanPicker) -> None:
        self._layout = layout
        self._windower = windower
        self._picker = picker
        self.capacity = layout.capacity
        self.can_pad = layout.can_pad

    def encode(self, examples: Sequence[Question]) -> list[Row]:
        return [
            Row(index, window.size, window.arrays, window)
            for index, example in enumerate(examples)
            for window in self._windower.windows(example.question, example.context)
        ]

    def collate(self, rows: Sequence[Row]) -> Arrays:
        return self._layout.collate([row.arrays for row in rows])

    def significant(self, inputs: Arrays) -> Array:
        return tokens.significant(inputs)

    def predict(self, example: Question, rows: Sequence[Row], outputs: Sequence[Arrays]) -> str:
        return self._picker.answers([row.detail for row in rows], outputs, example.version_2)[0]

    def adapt(self, runner: Runner) -> Runner:
        return runner

    def space(self, random: Random) -> InputSpace:
        return TokenSpace(self._layout, random)

    def traits(self, inputs: Arrays) -> Traits:
        return tokens.traits(inputs)

    def shrink(self, inputs: Arrays, fails: Callable[[Arrays], bool]) -> Arrays:
        return self._layout.shrink(inputs, fails)

    def culprit(self, inputs: Arrays) -> str | None:
        return tokens.lone_token(inputs)
