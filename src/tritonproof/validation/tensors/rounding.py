"""Measure a reference's own rounding error on given inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tritonproof.core.precisions import Precision
from tritonproof.core.runner import Runner
from tritonproof.tasks.codec import Codec
from tritonproof.tasks.detection.boxes import CLASS
from tritonproof.tasks.finishing.unordered import unordered_in
from tritonproof.tensors import ALTERNATIVES_SUFFIX, Arrays, alternatives_of, is_text, take_rows
from tritonproof.validation.tensors.outputs import Expectation, compare_outputs
from tritonproof.validation.tolerances import Rounding


@dataclass(frozen=True)
class Meter(ABC):
    """Finds out how far honest answers to an input may lie from the reference's."""

    codec: Codec
    precision: Precision
    # Whether a row's rounding depends on the other rows of its batch.
    whole_batch: bool

    @abstractmethod
    def measure(self, inputs: Arrays, draws: int) -> dict[str, Rounding]:
        """Return each numeric output's rounding, over `draws` runs that round differently."""

    def measure_rows(self, inputs: Arrays, rows: list[int], draws: int) -> dict[str, Rounding]:
        """Measure on those rows of a batch, or on all if a row's rounding depends on the others."""
        return self.measure(inputs if self.whole_batch else take_rows(inputs, rows), draws)


@dataclass(frozen=True)
class RoundingMeter(Meter):
    """Runs the reference at two precisions, and takes the gap between them for its rounding."""

    # Gives a runner of the model at a precision, for a draw.
    runner_at: Callable[[str, int], Runner]

    def measure(self, inputs: Arrays, draws: int) -> dict[str, Rounding]:
        rough = [self._run(inputs, self.precision.rough, draw) for draw in range(draws)]
        fine = self._run(inputs, self.precision.fine, 0)
        return rounding_between(rough, Expectation(fine, self.codec.significant(inputs)))

    def _run(self, inputs: Arrays, precision: str, draw: int) -> Arrays:
        adapt = self.codec.adapt if self.whole_batch else self.codec.as_reference
        return measured_outputs(adapt(self.runner_at(precision, draw)).run(inputs))


def measured_outputs(outputs: Arrays) -> Arrays:
    """Return the outputs that are numbers, and those that say how a set's members are paired."""
    marks = {CLASS, *map(alternatives_of, unordered_in(outputs))}
    return {name: array for name, array in outputs.items() if not is_text(array) or name in marks}


def rounding_between(rough: Sequence[Arrays], fine: Expectation) -> dict[str, Rounding]:
    """Return how far outputs at a lower precision lie from those at a higher one."""
    gaps = [compare_outputs(fine, outputs).gaps for outputs in rough]
    measured = {}
    for name, array in fine.outputs.items():
        if is_text(array) or name.endswith(ALTERNATIVES_SUFFIX):
            continue
        values = array[fine.significant]
        errors = np.max([each[name][fine.significant] for each in gaps], axis=0)
        # A reference that overflows at this precision says nothing about honest rounding.
        errors = np.nan_to_num(errors, posinf=0)
        finite = np.isfinite(values)
        # Ids and classes have no rounding, so they must be equal.
        exact = array.dtype.kind != "f"
        measured[name] = Rounding() if exact else Rounding.of(values[finite], errors[finite])
    return measured
