"""A deployment that takes plain arrays, with no padding: images, or any module's inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tritonproof.tasks.codec import BatchTraits, Codec, EncodedRow, InputSpace, Prediction, Random
from tritonproof.tasks.edits.base import Ask, Editor
from tritonproof.tensors import Arrays, Capacity, row_count


@dataclass
class ArrayCodec(Codec):
    """Stacks each example's arrays into a batch. Every position of an output counts."""

    capacity: Capacity
    # From an example to its arrays, with no batch axis.
    encode_one: Callable[[Any], Arrays]
    predict_one: Callable[[Arrays], Prediction]
    make_space: Callable[[Random], InputSpace]
    # The size of a batch's rows, in `unit`.
    length_of: Callable[[Arrays], int]
    unit: str
    # The axis along which each input can be cut, if it is free.
    free_axis: int | None = None
    make_editors: Callable[[Sequence[Arrays], Ask, Random], Sequence[Editor]] | None = None

    def encode(self, examples: Sequence[Any]) -> list[EncodedRow]:
        rows = [self.encode_one(example) for example in examples]
        return [
            EncodedRow(index, self.length_of({name: a[None] for name, a in arrays.items()}), arrays)
            for index, arrays in enumerate(rows)
        ]

    def predict(
        self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Prediction:
        return self.predict_one(outputs[0])

    def space(self, random: Random) -> InputSpace:
        return self.make_space(random)

    def editors(self, requests: Sequence[Arrays], ask: Ask, random: Random) -> Sequence[Editor]:
        return self.make_editors(requests, ask, random) if self.make_editors else ()

    def traits(self, inputs: Arrays) -> BatchTraits:
        return BatchTraits(row_count(inputs), self.length_of(inputs), unit=self.unit)

    def shortened(self, inputs: Arrays, length: int) -> Arrays | None:
        if self.free_axis is None:
            return None
        return {
            name: array.take(range(length), min(self.free_axis, array.ndim - 1))
            for name, array in inputs.items()
        }
