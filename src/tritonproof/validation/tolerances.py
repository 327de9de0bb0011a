"""Tolerances from the reference's own rounding error. The artifact never has a say in them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tritonproof.reports.wording import brief
from tritonproof.tasks.base import Codec
from tritonproof.tensors import Arrays, is_text
from tritonproof.validation.comparison import Expectation, compare
from tritonproof.validation.reference import Reference


@dataclass(frozen=True)
class Rule:
    # The rounding error is the gap between the reference at these two precisions.
    rough: str
    fine: str
    multiple: float
    # Shares of the output's largest magnitude.
    floor: float
    ceiling: float

    def allowed(self, rounding: float, scale: float) -> float:
        return min(max(self.multiple * rounding, self.floor * scale), self.ceiling * scale)

    def reason(self, rounding: float, scale: float) -> str:
        if self.multiple * rounding < self.floor * scale:
            return f"the {self.rough} floor"
        if self.multiple * rounding > self.ceiling * scale:
            return f"the {self.rough} ceiling"
        return f"{self.multiple:g}x the reference's {self.rough} rounding of {brief(rounding)}"


# Chosen with benchmarks/calibration.py; docs/benchmarks.md has its table.
_FP32 = Rule("fp32", "fp64", 16, 4e-6, 2e-3)
RULES = {
    "fp32": _FP32,
    "tf32": Rule("tf32", "fp32", 8, 1e-3, 0.1),
    "fp16": Rule("fp16", "fp32", 4, 2e-3, 0.1),
    "bf16": Rule("bf16", "fp32", 4, 1.6e-2, 0.5),
    # Served int8 is compared with the same file in process, which should be the same arithmetic.
    "int8": _FP32,
}
# Where an input magnifies rounding, one direction dominates, and a single draw may be near zero.
DRAWS = 4


@dataclass(frozen=True)
class Rounding:
    error: float = 0.0
    scale: float = 0.0

    def worst(self, other: "Rounding") -> "Rounding":
        return Rounding(max(self.error, other.error), max(self.scale, other.scale))


class Tolerances:
    def __init__(
        self, reference: Reference, codec: Codec, precision: str, overrides: Mapping[str, float]
    ) -> None:
        self.rule = RULES[precision]
        self._rough = [codec.adapt(reference.at(self.rule.rough, draw)) for draw in range(DRAWS)]
        self._fine = codec.adapt(reference.at(self.rule.fine))
        self._codec = codec
        self._overrides = overrides
        self._measured: dict[str, Rounding] = {}

    def calibrate(self, batches: Iterable[Arrays]) -> None:
        for inputs in batches:
            self._measured = self._including(inputs, draws=1)

    @property
    def allowed(self) -> dict[str, float]:
        return self._allowed(self._measured)

    @property
    def ceilings(self) -> dict[str, float]:
        """The most that any input could be allowed, give or take its own scale."""
        worst = {name: Rounding(math.inf, 2 * r.scale) for name, r in self._measured.items()}
        return self._allowed(worst)

    def allowed_for(self, inputs: Arrays) -> dict[str, float]:
        """Some inputs magnify rounding. Before one is failed, it is measured too."""
        return self._allowed(self._including(inputs, DRAWS))

    def rounding(self, output: str) -> Rounding:
        return self._measured[output]

    def reason(self, output: str, allowed: float) -> str:
        if output in self._overrides:
            return "set in the spec"
        if allowed != self.allowed[output]:
            return f"from the reference's {self.rule.rough} rounding on that very input"
        return self.rule.reason(self._measured[output].error, self._measured[output].scale)

    def _allowed(self, measured: Mapping[str, Rounding]) -> dict[str, float]:
        return {
            name: self._overrides.get(name, self.rule.allowed(rounding.error, rounding.scale))
            for name, rounding in measured.items()
        }

    def _including(self, inputs: Arrays, draws: int) -> dict[str, Rounding]:
        fine = {name: a for name, a in self._fine.run(inputs).items() if not is_text(a)}
        significant = self._codec.significant(inputs)
        expected = Expectation(fine, significant)
        errors = [compare(expected, rough.run(inputs)).errors for rough in self._rough[:draws]]
        measured = dict(self._measured)
        for name, array in fine.items():
            values = np.abs(array[significant].astype(np.float64))
            scale = float(values[np.isfinite(values)].max(initial=0))
            # Ids and classes have no rounding, so they must be equal.
            scale = scale if array.dtype.kind == "f" else 0.0
            # A reference that overflows at this precision says nothing about honest rounding.
            error = max((each[name] for each in errors if math.isfinite(each[name])), default=0.0)
            measured[name] = Rounding(error, scale).worst(measured.get(name, Rounding()))
        return measured
