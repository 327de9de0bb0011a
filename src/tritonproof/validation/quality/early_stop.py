"""Stop the data check as soon as its verdict is decided, by an interval that allows many looks.

Clusters come in a random order, each with a chance in step with its size. A gambler stakes on each
that the served model keeps the margin, and another that it does not. Against a model that does not
deserve it, the chance that either one's money ever grows forty-fold is at most 1 in 40 (Ville's
inequality). The bets follow Waudby-Smith and Ramdas, "Estimating means of bounded random variables
by betting".
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tritonproof import progress
from tritonproof.disk_lists import Selection, spooled
from tritonproof.tasks.base import Example
from tritonproof.tasks.codec import Random
from tritonproof.tensors import Array
from tritonproof.validation.quality.scores import Scores
from tritonproof.validation.quality.statistics import CONFIDENCE, Parity
from tritonproof.validation.request_log import RequestLog
from tritonproof.validation.session import DataComparison, Session

# The gambler's money is split evenly among these shares of it to stake.
_STAKES = np.array([0.02, 0.05, 0.1, 0.2, 0.4, 0.7, 0.95])[:, None]
_WINNING_WEALTH = 2 / (1 - CONFIDENCE)
_SHARES = np.linspace(0.001, 2, 2000)
_LOOK_EVERY = 64


def drawn_order(sizes: Sequence[int], random: Random) -> list[int]:
    """Shuffle the clusters, so that at each step every example left is as likely to come next."""
    waits = random.standard_exponential(len(sizes))
    with np.errstate(divide="ignore"):
        return np.argsort(waits / sizes).tolist()


@dataclass(frozen=True)
class RunningScores:
    """Each side's total score in the clusters seen so far, in the order of `drawn_order`."""

    reference: Array
    served: Array
    sizes: Array
    # How many examples there are in all.
    total: int

    @classmethod
    def of(
        cls,
        reference: Sequence[float],
        served: Sequence[float],
        clusters: Sequence[Hashable],
        total: int,
    ) -> "RunningScores":
        """Sum up scores from 0 to 1, each with its cluster."""
        sums: dict[Hashable, Array] = defaultdict(lambda: np.zeros(3))
        for cluster, *scores in zip(clusters, reference, served, strict=True):
            sums[cluster] += (*np.clip(scores, 0, 1), 1)
        ours, theirs, sizes = np.array(list(sums.values())).T
        return cls(ours, theirs, sizes, total)

    def verdict(self, margin: float) -> str | None:
        """Return "pass" or "fail" if these scores decide it."""
        if not self.reference.any():
            return None
        return "pass" if self._shows(margin, 1) else "fail" if self._shows(margin, -1) else None

    def parity(self, margin: float) -> Parity | None:
        """Return the verdict with its interval, if these scores decide it."""
        verdict = self.verdict(margin)
        if verdict is None:
            return None
        below = bisect_left(_SHARES, True, key=lambda share: not self._shows(share, 1))
        above = bisect_left(_SHARES, True, key=lambda share: self._shows(share, -1))
        low = float(_SHARES[below - 1]) if below else 0.0
        high = float(_SHARES[above]) if above < len(_SHARES) else np.inf
        ratio = float(self.served.sum() / self.reference.sum())
        if verdict == "pass":
            return Parity(ratio, max(low, margin), high, "pass")
        return Parity(ratio, low, min(high, margin), "fail")

    def _shows(self, share: float, side: int) -> bool:
        """Say whether the served score is surely above (1) or below (-1) that share."""
        gains = side * (self.served - share * self.reference)
        left = self.total - np.cumsum(self.sizes) + self.sizes
        # If the whole gains nothing, what was lost so far must be made up by the rest.
        fair = np.maximum(-(np.cumsum(gains) - gains) / left, 0)
        worst = (share if side > 0 else 1) + fair
        growth = np.log1p(_STAKES * (gains / self.sizes - fair) / worst).sum(axis=1)
        return bool(np.logaddexp.reduce(growth) >= np.log(_WINNING_WEALTH * len(_STAKES)))


def compare_until_decided(session: Session, log: RequestLog) -> DataComparison:
    """Compare shuffled examples until a request has failed, or their quality is beyond doubt.

    The session's examples become those that were compared.
    """
    task = session.run.task
    standard = session.run.standard
    everything = session.examples
    has_labels = any(example.labelled for example in everything)
    counts = [example.labelled or not has_labels for example in everything]
    merged = DataComparison()
    seen: list[int] = []
    ours: list[float] = []
    theirs: list[float] = []
    clusters: list[Hashable] = []
    with progress.counting("Comparing", len(everything), "examples") as advance:
        for numbers in _looks(everything, counts, standard.random("order")):
            examples = [everything[number] for number in numbers]
            own_log = RequestLog(log.history)
            chunk = session.compare_chunk(examples, own_log, advance)
            log.merge(own_log)
            merged += chunk
            seen += numbers
            if log.failure:
                break
            if not any(counts[n] for n in numbers):
                continue
            paired = Scores(task, examples, chunk.reference, chunk.served).paired()
            if paired.weighted:
                # Only a mean can be bet on.
                continue
            ours += paired.reference
            theirs += paired.served
            clusters += paired.clusters
            if session.judges_by_scores(merged, has_labels):
                running = RunningScores.of(ours, theirs, clusters, sum(counts))
                if parity := running.parity(standard.margin):
                    merged = replace(merged, decided=parity)
                    break
    session.examples = spooled(Selection(everything, seen))
    return merged


def _looks(
    examples: Sequence[Example], counts: Sequence[bool], random: Random
) -> Iterator[list[int]]:
    """Yield the numbers of the examples in whole clusters. Later looks come further apart."""
    clusters = defaultdict(list)
    for number, example in enumerate(examples):
        clusters[example.cluster].append(number)
    groups = list(clusters.values())
    waiting: list[int] = []
    done = 0
    for place in drawn_order([sum(counts[n] for n in group) for group in groups], random):
        waiting += groups[place]
        if len(waiting) >= min(max(_LOOK_EVERY, done // 16), 16 * _LOOK_EVERY):
            yield waiting
            done += len(waiting)
            waiting = []
    if waiting:
        yield waiting
