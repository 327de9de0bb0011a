"""Estimate served quality as a share of the reference's, from paired and clustered scores.

The interval is a Bayesian bootstrap over clusters, with one imagined cluster added: for the lower
end, one that only the reference gets right, and for the upper, one that only the served model does.
That cluster keeps the interval honest when nothing disagrees. For scores of 0 or 1 in clusters of
one, with a perfect reference, the lower end is the exact Clopper-Pearson bound.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tritonproof.tensors import Array

CONFIDENCE = 0.95
_DRAWS = 4000
_POOLED_DRAWS = 400
_GROWTH_STEP = 1.2
_MAX_GROWTH = 4096

# From a weight for each example to a metric.
Weighted = Callable[[Array], float]


@dataclass(frozen=True)
class Parity:
    """This holds served quality as a share of the reference's, its interval and its verdict."""

    # None when the reference scored nothing, so that there is nothing to be a share of.
    ratio: float | None
    low: float
    high: float
    verdict: Literal["pass", "fail", "inconclusive"]


class _Bootstrap(ABC):
    """Judges both sides' total scores, from draws of what they might have been."""

    _examples: int
    # Each side's total, the most that a total can be, and the size of the imagined cluster.
    _seen: tuple[float, float]
    _perfect_total: float
    _imagined: float

    @abstractmethod
    def _drawn(self, growth: float, random: np.random.Generator) -> Array:
        """Return draws of the two totals as [side, draw], for `growth` times the examples."""

    def parity(self, margin: float, growth: float = 1.0) -> Parity:
        """Judge the scores against a margin, as if there were `growth` times as many."""
        total_reference, total_served = self._seen
        if not total_reference:
            return Parity(None, 0.0, np.inf, "inconclusive")
        random = np.random.default_rng(0)
        reference, served = self._drawn(growth, random)
        imagined = self._imagined * random.standard_exponential(_DRAWS)
        tail = (1 - CONFIDENCE) / 2
        low = float(np.quantile(served / (reference + imagined), tail))
        high = float(np.quantile((served + imagined) / reference, 1 - tail))
        ratio = float(total_served / total_reference)
        # No share can pass that of a perfect score. That is 1 or more, so no verdict turns on it.
        high = min(high, max(float(self._perfect_total / total_reference), ratio, 1.0))
        if low >= margin:
            return Parity(ratio, low, high, "pass")
        return Parity(ratio, low, high, "fail" if high < margin else "inconclusive")

    def examples_needed(self, margin: float) -> int | None:
        """Estimate how many such examples would decide it, or None if it sits on the margin."""
        growth = 1.0
        while (growth := growth * _GROWTH_STEP) < _MAX_GROWTH:
            if self.parity(margin, growth).verdict != "inconclusive":
                # One step more, since this one may only just have settled it.
                return int(float(f"{_GROWTH_STEP * growth * self._examples:.2g}"))
        return None


class PairedScores(_Bootstrap):
    """This holds both sides' scores on the same examples, summed over clusters."""

    def __init__(
        self, reference: Sequence[float], served: Sequence[float], clusters: Sequence[Hashable]
    ) -> None:
        sums: dict[Hashable, Array] = defaultdict(lambda: np.zeros(3))
        for cluster, *scores in zip(clusters, reference, served, strict=True):
            sums[cluster] += (*scores, 1)
        table = np.array(list(sums.values()))
        self._examples = len(clusters)
        self._perfect_total = len(clusters) * max(1.0, *reference, *served)
        # Equal clusters share one draw, which keeps a large data set cheap.
        self._totals, self._counts = np.unique(table[:, :2].round(3), axis=0, return_counts=True)
        # The size of the cluster that a random example lies in.
        self._imagined = float((table[:, 2] ** 2).sum() / table[:, 2].sum())
        self._seen = tuple(self._counts @ self._totals)

    def _drawn(self, growth: float, random: np.random.Generator) -> Array:
        weights = random.standard_gamma(self._counts * growth, (_DRAWS, len(self._counts)))
        return (weights @ self._totals).T


class PooledScores(_Bootstrap):
    """This holds a metric from 0 to 1 that is worked out on all the examples at once."""

    def __init__(self, reference: Weighted, served: Weighted, examples: int) -> None:
        self._examples = examples
        self._perfect_total = examples
        self._imagined = 1.0

        def totals(weights: Array) -> tuple[float, float]:
            return reference(weights) * examples, served(weights) * examples

        random = np.random.default_rng(0)
        self._seen = totals(np.ones(examples))
        self._draws = np.array(
            [totals(random.standard_exponential(examples)) for _ in range(_POOLED_DRAWS)]
        )

    def _drawn(self, growth: float, random: np.random.Generator) -> Array:
        # Each draw costs a pass over all the examples, so more examples only narrow the same draws.
        narrowed = self._seen + (self._draws - self._seen) / np.sqrt(growth)
        return growth * np.resize(narrowed, (_DRAWS, 2)).T
