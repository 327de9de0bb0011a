"""Task metrics for both sides, and whether a model that may differ kept its quality."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from tritonproof.reports.report import Json, Report, check_result
from tritonproof.reports.wording import counted, metric_label
from tritonproof.tasks.base import Example, Prediction, Task
from tritonproof.validation.statistics import CONFIDENCE, PairedScores
from tritonproof.validation.target import ValidationTarget

_MAX_DIFFERENCES = 100


@dataclass(frozen=True)
class Scores:
    task: Task
    examples: Sequence[Example]
    reference: Sequence[Prediction]
    # None where the server gave nothing usable.
    served: Sequence[Prediction | None]
    # Set where `reference` comes from a teacher, which is scored on its own reading of the data.
    teacher: ValidationTarget | None = None

    def add_to(self, report: Report) -> None:
        report.examples = len(self.examples)
        report.metrics = {
            "reference": self.metrics_of_reference(),
            "served": self._metrics(self.served),
        }
        report.agreement = {name: 100 * fmean(values) for name, values in self._agreement.items()}
        report.differences = [
            {
                "id": example.id,
                "input": example.summary,
                "reference": str(ours),
                "served": None if theirs is None else str(theirs),
            }
            for example, ours, theirs in zip(
                self.examples, self.reference, self.served, strict=True
            )
            if theirs is None or str(ours) != str(theirs)
        ][:_MAX_DIFFERENCES]
        if 0 < len(self._labelled) < len(self.examples):
            report.notes.append(f"Metrics cover the {len(self._labelled)} labelled examples.")

    def metrics_of_reference(self) -> dict[str, float]:
        return self._of_reference._metrics(self.reference)

    @property
    def _of_reference(self) -> "Scores":
        other = self.teacher
        return Scores(other.task, other.examples, self.reference, self.reference) if other else self

    def _metrics(self, predictions: Sequence[Prediction | None]) -> dict[str, float]:
        if not self._labelled:
            return {}
        scores = self._scored(predictions)
        means = {name: fmean(each[name] for each in scores) for name in scores[0]}
        means |= self.task.pooled_metrics(
            [self.examples[i] for i in self._labelled], [predictions[i] for i in self._labelled]
        )
        return {name: 100 * value for name, value in means.items()}

    def quality_check(self, margin: float, name: str = "quality", whose: str = "reference") -> Json:
        if self._labelled:
            metric, indices = self.task.quality_metric, self._labelled
            reference, served = (
                [scores[metric] for scores in side]
                for side in (self._of_reference._scored(self.reference), self._scored(self.served))
            )
        else:
            metric, served = next(iter(self._agreement.items()))
            indices, reference = list(range(len(served))), [1.0] * len(served)
        clusters = [self.examples[index].cluster for index in indices]
        return parity_check(name, metric, whose, (reference, served, clusters), margin)

    @cached_property
    def _labelled(self) -> list[int]:
        return [index for index, example in enumerate(self.examples) if example.labelled]

    @cached_property
    def _agreement(self) -> dict[str, list[float]]:
        """A failed request agrees with nothing."""
        answered = [index for index, each in enumerate(self.served) if each is not None]
        if not answered:
            return {"agreement": [0.0] * len(self.examples)}
        sides = (
            [side[i] for i in answered] for side in (self.examples, self.reference, self.served)
        )
        measures = self.task.agreement(*sides)
        first = next(iter(measures))
        by_index = dict(zip(answered, measures[first], strict=True))
        return measures | {first: [by_index.get(i, 0.0) for i in range(len(self.examples))]}

    def _scored(self, predictions: Sequence[Prediction | None]) -> list[dict[str, float]]:
        return [
            # A failed request is not the same as a right "no answer".
            dict.fromkeys(self.task.score(self.examples[i], self.reference[i]), 0.0)
            if predictions[i] is None
            else self.task.score(self.examples[i], predictions[i])
            for i in self._labelled
        ]


def parity_check(
    name: str,
    metric: str,
    whose: str,
    scores: tuple[Sequence[float], Sequence[float], Sequence[Hashable]],
    margin: float,
) -> Json:
    """`scores` are the other model's, the served ones, and the cluster of each."""
    paired, clusters = PairedScores(*scores), scores[2]
    parity = paired.parity(margin)
    label, needed = metric_label(metric), None
    if parity.ratio is None:
        detail = f"The {whose}'s {label} is 0 on this data, so there is no quality to keep"
    else:
        detail = (
            f"{label} is {parity.ratio:.3f} of the {whose}'s ({CONFIDENCE:.0%} interval "
            f"{parity.low:.3f} to {parity.high:.3f}; margin {margin:g})"
        )
    if parity.ratio is not None and parity.verdict == "inconclusive":
        needed = paired.examples_needed(margin)
        outlook = f"about {needed:,} would do" if needed else "it is too near the margin"
        detail += f". Too few to tell with {counted(len(clusters), 'example')}: {outlook}"
    return check_result(
        name,
        parity.verdict,
        detail,
        metric=metric,
        ratio=parity.ratio,
        interval=[parity.low, parity.high],
        margin=margin,
        clusters=len(set(clusters)),
        examples_needed=needed,
    )
