"""A deployment that takes plain arrays, with no padding: images, or any module's inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.runners import Runner
from tritonproof.tasks.codec import BatchTraits, EncodedRow, InputSpace, Prediction, Random
from tritonproof.tensors import Array, Arrays, Capacity, row_count


@dataclass
class ArrayCodec:
    """Stacks each example's arrays into a batch. Every position of an output counts."""

    capacity: Capacity
    # From an example to its arrays, with no batch axis.
    encode_one: Callable[[Any], Arrays]
    predict_one: Callable[[Arrays], Prediction]
    make_space: Callable[[Random], InputSpace]
    # The size of a batch's rows, in `unit`.
    length_of: Callable[[Arrays], int]
    unit: str
    can_pad: bool = False
    server_pads: bool = False

    def encode(self, examples: Sequence[Any]) -> list[EncodedRow]:
        rows = [self.encode_one(example) for example in examples]
        return [
            EncodedRow(index, self.length_of({name: a[None] for name, a in arrays.items()}), arrays)
            for index, arrays in enumerate(rows)
        ]

    def collate(self, rows: Sequence[EncodedRow]) -> Arrays:
        return self.capacity.fill(stacked([row.arrays for row in rows]))

    def significant(self, inputs: Arrays) -> Array:
        return np.ones(row_count(inputs), bool)

    def predict(
        self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Prediction:
        return self.predict_one(outputs[0])

    def adapt(self, runner: Runner) -> Runner:
        return runner

    def space(self, random: Random) -> InputSpace:
        return self.make_space(random)

    def traits(self, inputs: Arrays) -> BatchTraits:
        return BatchTraits(row_count(inputs), self.length_of(inputs), unit=self.unit)

    def shrink(self, inputs: Arrays, fails: Callable[[Arrays], bool]) -> Arrays:
        return inputs

    def culprit(self, inputs: Arrays) -> str | None:
        return None


def stacked(rows: Sequence[Arrays]) -> Arrays:
    """Join rows of equal shapes into a batch."""
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
