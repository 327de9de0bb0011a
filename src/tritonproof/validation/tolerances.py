"""Tolerances that follow from the reference's own rounding error."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tritonproof.precisions import Precision
from tritonproof.reports.wording import brief

# Where an input magnifies rounding, one direction dominates, and a single draw may be near zero.
DRAWS = 4
# Two runs of a sound reference differ by less than this share of an output's magnitude.
STEADY_SHARE = 1e-4


@dataclass(frozen=True)
class Rounding:
    """The largest rounding error that was measured in an output, and its largest magnitude."""

    error: float = 0.0
    scale: float = 0.0

    def including(self, other: "Rounding") -> "Rounding":
        """Return what both measurements show together."""
        return Rounding(max(self.error, other.error), max(self.scale, other.scale))


@dataclass(frozen=True)
class Tolerances:
    """The error that each part of an answer is allowed."""

    precision: Precision
    # The user's own absolute tolerances, which replace the measured ones.
    overrides: Mapping[str, float]
    rounding: Mapping[str, Rounding] = field(default_factory=dict)

    def including(self, measured: Mapping[str, Rounding]) -> "Tolerances":
        """Return the tolerances that hold once these measurements count too."""
        both = {p: each.including(self.rounding.get(p, each)) for p, each in measured.items()}
        return replace(self, rounding={**self.rounding, **both})

    def allowed(self, part: str) -> float:
        """Return the largest error that passes."""
        if part in self.overrides:
            return self.overrides[part]
        return self.precision.allowed(self.rounding[part].error, self.rounding[part].scale)

    def could_excuse(self, part: str, error: float) -> bool:
        """Say whether any input could be allowed this error, give or take its own scale."""
        most = self.precision.allowed(math.inf, 2 * self.rounding[part].scale)
        return error <= self.overrides.get(part, most)

    def reason(self, part: str, allowed: float) -> str:
        """Say where a tolerance that was applied came from."""
        precision = self.precision
        rounding = self.rounding[part]
        if part in self.overrides:
            return "set in the spec"
        if allowed != self.allowed(part):
            return f"from the reference's {precision.rough} rounding on that very input"
        if precision.multiple * rounding.error < precision.floor * rounding.scale:
            return f"the {precision.rough} floor"
        if precision.multiple * rounding.error > precision.ceiling * rounding.scale:
            return f"the {precision.rough} ceiling"
        return (
            f"{precision.multiple:g}x the reference's {precision.rough} rounding "
            f"of {brief(rounding.error)}"
        )
