"""How far an engine's probabilities are from the reference's, and how far they may rightly be."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tritonproof.core.generation import Steps
from tritonproof.core.precisions import Precision
from tritonproof.decoding.settings import Settings
from tritonproof.reports.wording import brief, counted
from tritonproof.tensors import Array
from tritonproof.validation.comparison import Difference
from tritonproof.validation.generation.reference import GenerationReference
from tritonproof.validation.tolerances import DRAWS

# Logprobs in fp32 tell neither a smaller rest nor a smaller divergence.
_LEAST_REST = 1e-6
LEAST_DIVERGENCE = 1e-7
# One answer is judged by the mean of the divergence's root, which a lone unstable position does not
# sway. It may be so many times the simulated one's, and more where there are few positions.
_LONG_RUN_MULTIPLE = 2.5
_SHORT_RUN_MULTIPLE = 8
_SETTLING = 0.75
_AS_GIVEN = Settings(forced_token_ids=(0,))


def divergence(reference: Array, other: Array) -> Array:
    """Return KL(reference, other) at each position, from the logprobs of the same tokens.

    NaN fills a row up. All the tokens that are not listed count as one, which can only lower it.
    """
    is_listed = ~np.isnan(other)
    p, q = (np.where(is_listed, np.exp(each.astype(float)), 0) for each in (reference, other))
    p, q = (np.column_stack([each, np.maximum(1 - each.sum(1), _LEAST_REST)]) for each in (p, q))
    with np.errstate(divide="ignore", invalid="ignore"):
        # In this form each term is of second order, so an error in the totals does not count.
        terms = np.where(p > 0, p * np.log(p / q) - p, 0) + q
    return np.asarray(terms.sum(1).clip(0))


def listed_logprobs(rows: Steps, width: int) -> Array:
    """Return the values of each step in a row, filled up with NaN."""
    table = np.full((len(rows), width), np.nan)
    for row, step in zip(table, rows, strict=True):
        row[: len(step)] = list(step.values())[:width]
    return table


def mean_difference(
    part: str, divergences: Array, simulated: float, name: str
) -> Iterator[Difference]:
    """Yield a fault if an answer as a whole is too far off. `simulated` is a `typical` too."""
    multiple = _LONG_RUN_MULTIPLE + _SHORT_RUN_MULTIPLE / len(divergences) ** _SETTLING
    allowed = multiple**2 * max(simulated, LEAST_DIVERGENCE)
    if not typical(divergences) <= allowed:
        yield Difference.fault(
            part,
            f"{part} logprobs have a typical KL divergence of {brief(typical(divergences))} over "
            f"{counted(len(divergences), 'position')}, and {name} explains {brief(allowed)}",
        )


def typical(divergences: Array) -> float:
    """Return the square of the mean root."""
    return float(np.sqrt(divergences).mean() ** 2)


@dataclass(frozen=True)
class Simulation:
    """Runs the reference at an engine's precision, to see what that costs along the same tokens."""

    reference: GenerationReference
    precision: Precision
    # Prompts and their continuations, which show the cost on ordinary text.
    samples: Sequence[tuple[list[int], list[int]]]

    @cached_property
    def usual(self) -> float:
        """The typical divergence on the samples."""
        found = [self.along(ids, tokens, whole=True) for ids, tokens in self.samples]
        return typical(np.concatenate(found))

    def along(self, ids: list[int], tokens: list[int], whole: bool, draw: int = 0) -> Array:
        """Return the coarsest honest copy's divergence, over the reference's best tokens."""
        reference = self.reference
        best = reference.score(ids, tokens, reference.own_tokens(ids, tokens, whole), _AS_GIVEN)
        coarsest = self.precision.simulated[-1]
        rough = reference.score(ids, tokens, best["top_ids"], _AS_GIVEN, coarsest, draw)
        found = divergence(best["top"], rough["wanted"])
        # A reference that overflows at this precision says nothing about honest rounding.
        return np.where(np.isfinite(rough["wanted"]).all(axis=1), found, 0)

    def most_on(self, ids: list[int], tokens: list[int], whole: bool, places: Array) -> float:
        """Return the largest typical divergence at those of a sequence's positions."""
        draws = range(1 if self.precision.quantised else DRAWS)
        found = (typical(self.along(ids, tokens, whole, draw)[places]) for draw in draws)
        return max(self.usual, *found)
