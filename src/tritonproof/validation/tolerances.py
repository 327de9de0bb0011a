"""Tolerances that follow from the reference's own rounding error."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tritonproof.core.precisions import Precision
from tritonproof.reports.wording import brief
from tritonproof.tensors import Array

# Where an input magnifies rounding, one direction dominates, and a single draw may be near zero.
DRAWS = 4
# Two runs of a sound reference differ by less than this share of a value's magnitude.
STEADY_SHARE = 1e-4

# A value is judged by the rounding of those that are at most this many octaves larger.
_NEAR_OCTAVES = 2
# Near zero that leaves too few, so the smallest few count too, unless they are far larger.
_FEWEST_VALUES = 8
_FAR_OCTAVES = 8
# Fewer values show less of the rounding's tail than a whole output does.
_SLACK = 4


@dataclass(frozen=True)
class ToleranceCurve:
    """A tolerance for each magnitude of the expected value."""

    # Pairs of a magnitude and the tolerance up to it, in rising order. The last goes on for ever.
    steps: tuple[tuple[float, float], ...]

    @classmethod
    def flat(cls, allowed: float) -> "ToleranceCurve":
        """Return one tolerance for values of any size."""
        return cls(((0.0, allowed),))

    def at(self, expected: Array) -> Array:
        """Return the tolerance for each of these expected values."""
        tops, allowed = np.array(self.steps).T
        return allowed[np.searchsorted(tops[:-1], np.abs(expected.astype(np.float64)))]

    def times(self, factor: float) -> "ToleranceCurve":
        """Return the curve with every tolerance multiplied."""
        return ToleranceCurve(tuple((top, allowed * factor) for top, allowed in self.steps))


@dataclass(frozen=True)
class Rounding:
    """The largest rounding error that was measured in an output, and its largest magnitude."""

    error: float = 0.0
    scale: float = 0.0
    # For each octave of magnitudes, the largest error and the number of values that were seen.
    octaves: Mapping[int, tuple[float, int]] = field(default_factory=dict)

    @classmethod
    def of(cls, values: Array, errors: Array) -> "Rounding":
        """Sum up finite values, and the rounding error of each."""
        present = values != 0
        exponents = np.frexp(values[present])[1]
        octaves = {
            int(octave): (float(errors[present][exponents == octave].max()), int(count))
            for octave, count in zip(*np.unique(exponents, return_counts=True), strict=True)
        }
        return cls(float(errors.max(initial=0)), float(np.abs(values).max(initial=0)), octaves)

    def including(self, other: "Rounding") -> "Rounding":
        """Return what both measurements show together."""
        octaves = dict(self.octaves)
        for octave, (error, count) in other.octaves.items():
            known, seen = octaves.get(octave, (0.0, 0))
            octaves[octave] = (max(error, known), count + seen)
        return Rounding(max(self.error, other.error), max(self.scale, other.scale), octaves)

    def near(self, octave: int) -> "Rounding":
        """Return the rounding of the values that are not much larger than those of this octave."""
        error = 0.0
        top = octave
        seen = 0
        for other, (own, count) in sorted(self.octaves.items()):
            if other > octave + (_FAR_OCTAVES if seen < _FEWEST_VALUES else _NEAR_OCTAVES):
                break
            error = max(error, own)
            top = max(top, other)
            seen += count
        return Rounding(error, 2.0**top)


@dataclass(frozen=True)
class Tolerances:
    """The error that each part of an answer is allowed."""

    precision: Precision
    # Tolerances that replace the measured ones: the user's own, or those of a saved case.
    overrides: Mapping[str, float | ToleranceCurve]
    rounding: Mapping[str, Rounding] = field(default_factory=dict)
    # Where every tolerance came from, if the reference has no higher precision to measure it by.
    origin: str | None = None

    def including(self, measured: Mapping[str, Rounding]) -> "Tolerances":
        """Return the tolerances that hold once these measurements count too."""
        both = {p: each.including(self.rounding.get(p, Rounding())) for p, each in measured.items()}
        return replace(self, rounding={**self.rounding, **both})

    def allowed(self, part: str) -> float:
        """Return the largest error that passes, which is that of the part's largest values."""
        return self.curves[part].steps[-1][1]

    @cached_property
    def curves(self) -> Mapping[str, ToleranceCurve]:
        """Each part's tolerance by magnitude, so that large values cannot hide small ones."""
        fixed = {
            part: each if isinstance(each, ToleranceCurve) else ToleranceCurve.flat(each)
            for part, each in self.overrides.items()
        }
        return {part: self._curve(each) for part, each in self.rounding.items()} | fixed

    def could_excuse(self, part: str, error: float, magnitude: float = 0.0) -> bool:
        """Say whether any input could be allowed this error, give or take its own scale."""
        scale = 2 * max(self.rounding[part].scale, magnitude)
        measurable = part not in self.overrides and self.rounding[part].scale + magnitude > 0
        return error <= (
            self.precision.allowed(math.inf, scale) if measurable else self.allowed(part)
        )

    def reason(self, part: str, allowed: float) -> str:
        """Say where a tolerance that was applied came from."""
        precision = self.precision
        rounding = self.rounding.get(part)
        if rounding is None or part in self.overrides:
            return "set in the spec"
        if not (allowed or rounding.scale):
            return "its values must be equal"
        if self.origin:
            return self.origin
        if allowed > self.allowed(part):
            return f"from the reference's {precision.rough} rounding on that very input"
        if allowed < self.allowed(part) and rounding.error:
            return f"from the reference's {precision.rough} rounding in values of that size"
        if precision.multiple * rounding.error < precision.floor * rounding.scale:
            return f"the {precision.rough} floor"
        if precision.multiple * rounding.error > precision.ceiling * rounding.scale:
            return f"the {precision.rough} ceiling"
        return (
            f"{precision.multiple:g}x the reference's {precision.rough} rounding "
            f"of {brief(rounding.error)}"
        )

    def _curve(self, rounding: Rounding) -> ToleranceCurve:
        precision = self.precision
        most = precision.allowed(rounding.error, rounding.scale)
        # Sigmoids and their like are computed to a fixed number of decimal places.
        least = precision.epsilon * min(rounding.scale, 1)
        steps: dict[float, float] = {}
        for octave in range(min(rounding.octaves, default=0), max(rounding.octaves, default=0)):
            near = rounding.near(octave)
            allowed = max(
                _SLACK * precision.multiple * near.error, precision.floor * near.scale, least
            )
            if allowed < most:
                # Of neighbours with one tolerance, only the last need be kept.
                steps[max([allowed, *steps])] = 2.0**octave
        below = [(top, allowed) for allowed, top in steps.items()]
        return ToleranceCurve((*below, (rounding.scale, most)))
