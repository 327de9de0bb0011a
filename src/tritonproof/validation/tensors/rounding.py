"""Measure a reference's own rounding error on given inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tritonproof.precisions import Precision
from tritonproof.references.cache import CachedReference
from tritonproof.tasks.base import Codec
from tritonproof.tensors import Arrays, is_text
from tritonproof.validation.tensors.outputs import Expectation, compare_outputs
from tritonproof.validation.tolerances import Rounding


@dataclass(frozen=True)
class RoundingMeter:
    """Runs the reference at two precisions, and takes the gap between them for its rounding."""

    reference: CachedReference
    outputs: Sequence[str]
    codec: Codec
    precision: Precision

    def measure(self, inputs: Arrays, draws: int) -> dict[str, Rounding]:
        """Return each numeric output's rounding, over `draws` runs that round differently."""
        rough = [self._run(inputs, self.precision.rough, draw) for draw in range(draws)]
        fine = self._run(inputs, self.precision.fine, 0)
        return rounding_between(rough, Expectation(fine, self.codec.significant(inputs)))

    def _run(self, inputs: Arrays, precision: str, draw: int) -> Arrays:
        outputs = self.codec.adapt(self.reference.runner(self.outputs, precision, draw)).run(inputs)
        return {name: array for name, array in outputs.items() if not is_text(array)}


def rounding_between(rough: Sequence[Arrays], fine: Expectation) -> dict[str, Rounding]:
    """Return how far outputs at a lower precision lie from those at a higher one."""
    errors = [compare_outputs(fine, outputs).errors for outputs in rough]
    measured = {}
    for name, array in fine.outputs.items():
        values = np.abs(array[fine.significant].astype(np.float64))
        # Ids and classes have no rounding, so they must be equal.
        scale = float(values[np.isfinite(values)].max(initial=0)) * (array.dtype.kind == "f")
        # A reference that overflows at this precision says nothing about honest rounding.
        finite = [each[name] for each in errors if math.isfinite(each[name])]
        measured[name] = Rounding(max(finite, default=0.0), scale)
    return measured
