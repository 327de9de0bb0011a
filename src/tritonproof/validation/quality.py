"""Task metrics for both sides, and whether a lossy model kept its quality."""

from collections.abc import Sequence

from tritonproof.reports.report import Json, check_result
from tritonproof.reports.wording import counted, metric_label
from tritonproof.tasks.base import Example, Task
from tritonproof.validation.data_pass import Predictions
from tritonproof.validation.statistics import CONFIDENCE, PairedScores

_MAX_DIFFERENCES = 100


class Scores:
    def __init__(self, task: Task, examples: Sequence[Example], predictions: Predictions) -> None:
        self._task = task
        self._examples = examples
        self._predictions = predictions
        self.labelled = [index for index, example in enumerate(examples) if example.labelled]
        self._reference = self._scored(predictions.reference)
        self._served = self._scored(predictions.served)

    def metrics(self) -> Json:
        def means(scores: list[dict[str, float]]) -> dict[str, float]:
            names = scores[0] if scores else ()
            return {name: 100 * sum(s[name] for s in scores) / len(scores) for name in names}

        return {"reference": means(self._reference), "served": means(self._served)}

    @property
    def agreement(self) -> list[float]:
        pairs = zip(self._predictions.reference, self._predictions.served, strict=True)
        return [float(ours == theirs) for ours, theirs in pairs]

    def differences(self) -> list[Json]:
        rows = zip(
            self._examples, self._predictions.reference, self._predictions.served, strict=True
        )
        differing = [
            {"id": example.id, "input": example.summary, "reference": ours, "served": theirs}
            for example, ours, theirs in rows
            if ours != theirs
        ]
        return differing[:_MAX_DIFFERENCES]

    def quality_check(self, margin: float) -> Json:
        if self.labelled:
            metric, indices = self._task.quality_metric, self.labelled
            reference = [scores[metric] for scores in self._reference]
            served = [scores[metric] for scores in self._served]
        else:
            metric, indices = "agreement", list(range(len(self._examples)))
            reference, served = [1.0] * len(indices), self.agreement
        clusters = [self._examples[index].cluster for index in indices]
        paired = PairedScores(reference, served, clusters)
        parity = paired.parity(margin)

        label, needed = metric_label(metric), None
        if parity.ratio is None:
            detail = f"The reference's {label} is 0 on this data, so there is no quality to keep"
        else:
            detail = (
                f"{label} is {parity.ratio:.3f} of the reference's ({CONFIDENCE:.0%} interval "
                f"{parity.low:.3f} to {parity.high:.3f}; margin {margin:g})"
            )
        if parity.ratio is not None and parity.verdict == "inconclusive":
            needed = paired.examples_needed(margin)
            outlook = f"about {needed:,} would do" if needed else "it is too near the margin"
            detail += f". Too few to tell with {counted(len(indices), 'example')}: {outlook}"
        return check_result(
            "quality",
            parity.verdict,
            detail,
            metric=metric,
            ratio=parity.ratio,
            interval=[parity.low, parity.high],
            margin=margin,
            clusters=len(set(clusters)),
            examples_needed=needed,
        )

    def _scored(self, predictions: list[str | None]) -> list[dict[str, float]]:
        scored = []
        for index in self.labelled:
            scores = self._task.score(self._examples[index], predictions[index] or "")
            # A failed request is not the same as a right "no answer".
            scored.append(dict.fromkeys(scores, 0.0) if predictions[index] is None else scores)
        return scored
