"""Compute both sides' task metrics, and judge whether a model that may differ kept its quality."""

import math
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from statistics import fmean
from typing import Any

from tritonproof.core.check_names import CheckName
from tritonproof.core.results import CheckResult
from tritonproof.disk_lists import Selection
from tritonproof.reports.wording import counted, metric_label
from tritonproof.tasks.base import Example, Task
from tritonproof.tasks.codec import Prediction
from tritonproof.validation.quality.statistics import (
    CONFIDENCE,
    PairedScores,
    Parity,
    PooledScores,
    Weighted,
)
from tritonproof.validation.run import Run

_MAX_DIFFERENCES = 100
# An upper end past this share comes from dividing by a score near 0, and bounds nothing.
_OPEN_ENDED = 2


@dataclass(frozen=True)
class ScorePairs:
    """Another model's score and the served one's for each example, with its cluster."""

    metric: str
    reference: Sequence[float]
    served: Sequence[float]
    clusters: Sequence[Hashable]
    # For a metric that is no mean of scores: each side's, from the examples' weights.
    weighted: tuple[Weighted, Weighted] | None = None


@dataclass(frozen=True)
class Scores:
    """This scores both sides' predictions for the same examples, by the task's metrics."""

    task: Task
    examples: Sequence[Example]
    reference: Sequence[Prediction]
    # None where the server gave nothing usable.
    served: Sequence[Prediction | None]
    # Set where `reference` comes from a teacher, which is scored on its own reading of the data.
    teacher: Run | None = None
    # The judgement of quality at which the data check stopped early, if it did.
    decided: Parity | None = None

    def added_to(self, result: CheckResult) -> CheckResult:
        """Return the result with these metrics, agreements and differences for the report."""
        answers = zip(self.examples, self.reference, self.served, strict=True)
        differences = (
            {
                "id": example.id,
                "input": example.summary,
                "reference": str(ours),
                "served": None if theirs is None else str(theirs),
            }
            for example, ours, theirs in answers
            if theirs is None or str(ours) != str(theirs)
        )
        sections = {
            "metrics": self.metrics,
            "agreement": self.agreement,
            "differences": list(islice(differences, _MAX_DIFFERENCES)),
        }
        notes = result.notes
        if 0 < len(self._labelled) < len(self.examples):
            notes += (f"Metrics cover the {len(self._labelled)} labelled examples.",)
        return replace(result, examples=len(self.examples), sections=sections, notes=notes)

    @cached_property
    def metrics(self) -> dict[str, dict[str, float]]:
        """Return each side's task metrics on the labelled examples, from 0 to 100."""
        return {
            "reference": self._of_reference._metrics(self.reference),
            "served": self._metrics(self.served),
        }

    @property
    def agreement(self) -> dict[str, float]:
        """Return how far the two sides agree on all examples, from 0 to 100."""
        return {name: 100 * fmean(values) for name, values in self.agreements.items()}

    @property
    def _of_reference(self) -> "Scores":
        other = self.teacher
        return Scores(other.task, other.examples, self.reference, self.reference) if other else self

    def _metrics(self, predictions: Sequence[Prediction | None]) -> dict[str, float]:
        if not self._labelled:
            return {}
        means = {name: fmean(scores) for name, scores in self._scored(predictions).items()}
        means |= self.task.pooled_metrics(
            Selection(self.examples, self._labelled), Selection(predictions, self._labelled)
        )
        unscaled = self.task.metrics_in_own_units
        return {name: value if name in unscaled else 100 * value for name, value in means.items()}

    def quality_check(
        self, margin: float, name: str = CheckName.QUALITY, whose: str = "reference"
    ) -> CheckResult:
        """Judge the served quality by the task's metric, or by agreement if there are no labels."""
        return parity_check(name, whose, self.paired(), margin, self.decided)

    def paired(self) -> ScorePairs:
        """Return both sides' scores by the task's metric, or their agreement if it has none."""
        metric = self.task.quality_metric
        indices = self._labelled
        clusters = [self.examples[index].cluster for index in indices]
        ours = self._of_reference._weighted(self.reference)
        theirs = self._weighted(self.served)
        if ours and theirs:
            return ScorePairs(metric, (), (), clusters, (ours, theirs))
        reference = self._of_reference._scored(self.reference).get(metric)
        if reference and fmean(reference) >= self.task.least_quality:
            served = self._scored(self.served).get(metric, [0.0] * len(reference))
            return ScorePairs(metric, reference, served, clusters)
        metric, agreed = next(iter(self.agreements.items()))
        clusters = [example.cluster for example in self.examples]
        return ScorePairs(metric, [1.0] * len(agreed), agreed, clusters)

    def _weighted(self, predictions: Sequence[Prediction | None]) -> Weighted | None:
        if not self._labelled:
            return None
        sides = (Selection(side, self._labelled) for side in (self.examples, predictions))
        return self.task.weighted_quality(*sides)

    @cached_property
    def _labelled(self) -> Sequence[int]:
        return array("q", (index for index, each in enumerate(self.examples) if each.labelled))

    @cached_property
    def agreements(self) -> dict[str, list[float]]:
        """Each measure of agreement by example. A failed request agrees with nothing."""
        answered = array("q", (index for index, each in enumerate(self.served) if each is not None))
        if not answered:
            return {"agreement": [0.0] * len(self.examples)}
        sides = (Selection(side, answered) for side in (self.examples, self.reference, self.served))
        measures = self.task.agreement(*sides)
        first = next(iter(measures))
        of_all = [0.0] * len(self.examples)
        for index, value in zip(answered, measures[first], strict=True):
            of_all[index] = value
        return measures | {first: of_all}

    def _scored(self, predictions: Sequence[Prediction | None]) -> dict[str, Sequence[float]]:
        """Return each labelled example's score, by each metric that the first of them has."""
        columns: dict[str, Any] = {}
        for index in self._labelled:
            example = self.examples[index]
            if predictions[index] is None:
                # A failed request is not the same as a right "no answer".
                scores = dict.fromkeys(self.task.score(example, self.reference[index]), 0.0)
            else:
                scores = self.task.score(example, predictions[index])
            if index == self._labelled[0]:
                columns = {name: array("d") for name in scores}
            for name, column in columns.items():
                column.append(scores.get(name, 0))
        return columns


def parity_check(
    name: str, whose: str, scores: ScorePairs, margin: float, decided: Parity | None = None
) -> CheckResult:
    """Judge whether the served scores keep `margin` of those of the model that `whose` names."""
    metric = scores.metric
    clusters = scores.clusters
    paired = (
        PooledScores(*scores.weighted, len(clusters))
        if scores.weighted
        else PairedScores(scores.reference, scores.served, clusters)
    )
    parity = decided or paired.parity(margin)
    label = metric_label(metric)
    high = parity.high if parity.high <= _OPEN_ENDED else None
    needed = None
    if parity.ratio is None:
        detail = f"The {whose}'s {label} is 0 on this data, so there is no quality to keep"
    else:
        detail = (
            f"{label} is {parity.ratio:.3f} of the {whose}'s ({CONFIDENCE:.0%} interval "
            f"{_interval(parity.low, high)}; margin {margin:g})"
        )
    if parity.ratio is not None and parity.verdict == "inconclusive":
        needed = paired.examples_needed(margin)
        outlook = f"about {needed:,} would do" if needed else "it is too near the margin"
        detail += f". Too few to tell with {counted(len(clusters), 'example')}: {outlook}"
    figures = {
        "metric": metric,
        "ratio": parity.ratio,
        "interval": [parity.low, high],
        "margin": margin,
        "clusters": len(set(clusters)),
        "examples_needed": needed,
    }
    count = len(clusters)
    return CheckResult(name, parity.verdict, detail, count, count, figures, judges_quality=True)


def _interval(low: float, high: float | None) -> str:
    """Round outwards, so that the words never claim more than the figures do."""
    start = f"{math.floor(low * 1000) / 1000:.3f}"
    if high is None:
        return f"from {start}, with no useful upper end"
    return f"{start} to {math.ceil(round(high * 1000, 6)) / 1000:.3f}"
