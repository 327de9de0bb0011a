"""Score a black box's answers by the data's labels: as classes, as numbers or as transcripts."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tritonproof.tasks.audio import word_errors
from tritonproof.tasks.recorded import Outputs
from tritonproof.tensors import Array, Arrays, as_text

# Labels that are whole numbers count as classes, unless they have more values than this.
_MOST_CLASSES = 1000
_FEW_CLASSES = 20


@dataclass(frozen=True, slots=True)
class Answer(Outputs):
    """One example's outputs, with what a label can be held against."""

    # The first output that is one string or one integer.
    choice: str | None = None
    # Of the first output of floats: its width, its best place, and its last value.
    width: int = 0
    best: int = 0
    last: float = math.nan

    @classmethod
    def read(cls, outputs: Arrays, text: Outputs) -> "Answer":
        """Read outputs that `text` sums up. Further rows in them are copies of the first."""
        arrays = [np.atleast_1d(array) for array in outputs.values() if np.size(array)]
        single = (as_text(a) for a in arrays if a.dtype.kind != "f" and (a == a.flat[0]).all())
        choice = next((str(array.flat[0]) for array in single), None)
        floats = next((a.reshape(-1, a.shape[-1])[0] for a in arrays if a.dtype.kind == "f"), None)
        if floats is None:
            return cls(text.text, text.values, choice)
        return cls(
            text.text, text.values, choice, len(floats), int(floats.argmax()), float(floats[-1])
        )


def class_key(label: Any) -> str:
    """Return a label as it is compared: 1, 1.0 and True are one class, whatever their case."""
    text = str(label).strip().lower()
    return {"true": "1", "false": "0"}.get(text) or re.sub(r"^(-?\d+)[.,]0*$", r"\1", text)


@dataclass(frozen=True)
class Scoring:
    """What the labels are, and so which metrics apply."""

    kind: Literal["classes", "numbers", "transcripts"]
    # In the order of the model's numbers. Empty where the labels are those numbers.
    classes: Sequence[str] = ()
    # Such labels in rising order. They need not start at 0.
    numbers: Sequence[str] = ()

    @classmethod
    def of(cls, labels: Sequence[Any], known: Sequence[Any] | None) -> "Scoring":
        """`known` lists the model's classes. It is empty for a regressor, and None if unknown."""
        if known:
            return cls("classes", list(map(class_key, known)))
        keys = sorted(set(map(class_key, labels)))
        if not all(isinstance(each, int | float) for each in labels):
            return cls("classes", keys)
        are_few = len(keys) <= max(min(len(labels) // 2, _MOST_CLASSES), _FEW_CLASSES)
        are_ids = all(k == "-1" or (k.isdecimal() and int(k) <= _MOST_CLASSES) for k in keys)
        if known is None and are_few and are_ids:
            return cls("classes", numbers=sorted(keys, key=int))
        return cls("numbers")

    @property
    def chance(self) -> float:
        """The accuracy of a guess."""
        count = len(self.classes or self.numbers)
        return 1 / count if count > 1 else 0.0

    @property
    def quality_metric(self) -> str:
        """The metric that a margin applies to. Numbers have none from 0 to 1 for each example."""
        return "word_accuracy" if self.kind == "transcripts" else "accuracy"

    def score(self, label: Any, answer: Answer) -> dict[str, float]:
        """Return the metrics of one example."""
        if self.kind == "transcripts" and answer.choice is not None:
            return {"word_accuracy": word_errors.word_accuracy(label, answer.choice)}
        if self.kind == "classes" and (chosen := self._class(answer)) is not None:
            return {"accuracy": float(chosen == self._named(class_key(label)))}
        return {}

    def pooled(self, labels: Sequence[Any], answers: Sequence[Answer | None]) -> dict[str, float]:
        """Return the metrics that are no mean over the examples."""
        given = [each for each in answers if each]
        if self.kind == "numbers":
            has_numbers = len(given) == len(answers) and all(each.width == 1 for each in given)
            return _regression(labels, [each.last for each in given]) if has_numbers else {}
        if not (given and self.score(labels[0], given[0])):
            return {}
        if self.kind == "transcripts":
            heard = [(each and each.choice) or "" for each in answers]
            return {"wer": word_errors.word_error_rate(labels, heard)}
        truth = np.array([self._named(class_key(each)) for each in labels])
        chosen = np.array([(each and self._class(each)) or "" for each in answers])
        metrics = {"macro_f1": _macro_f1(truth, chosen)}
        is_binary = len(set(truth)) == 2 and all(each.width in (1, 2) for each in given)
        if is_binary and len(given) == len(answers) and len(self.classes) in (0, 2):
            is_second = truth == self._at(1, width=2)
            metrics["roc_auc"] = _roc_auc(is_second, [each.last for each in given])
        return metrics

    def _class(self, answer: Answer) -> str | None:
        if answer.choice is not None:
            return self._named(class_key(answer.choice))
        if answer.width > 1:
            fits = len(self.classes) in (0, answer.width)
            return self._at(answer.best, answer.width) if fits else None
        if answer.width == 0:
            return None
        # One float is the second class's probability, or else a class's number.
        key = class_key(answer.last)
        if len(self.classes) <= 2 and 0 <= answer.last <= 1 and key not in self.numbers:
            return self._at(int(answer.last > 0.5), width=2)
        return self._named(key)

    def _at(self, place: int, width: int) -> str:
        """Return the class at a place among that many scores."""
        names = self.classes or (self.numbers if len(self.numbers) == width else ())
        return names[place] if place < len(names) else str(place)

    def _named(self, key: str) -> str:
        """A number that is no class's name is a place among them."""
        is_place = key.isdecimal() and key not in self.classes
        return self.classes[int(key)] if is_place and int(key) < len(self.classes) else key


def _macro_f1(truth: Array, chosen: Array) -> float:
    scores = [
        2
        * ((truth == each) & (chosen == each)).sum()
        / ((truth == each).sum() + (chosen == each).sum())
        for each in {*truth, *chosen} - {""}
    ]
    return float(np.mean(scores))


def _roc_auc(is_positive: Array, scores: Sequence[float]) -> float:
    from scipy.stats import mannwhitneyu

    sides = np.array(scores)[is_positive], np.array(scores)[~is_positive]
    if not all(map(len, sides)):
        return math.nan
    return float(mannwhitneyu(*sides, method="asymptotic").statistic / math.prod(map(len, sides)))


def _regression(labels: Sequence[float], values: Sequence[float]) -> dict[str, float]:
    errors = np.subtract(values, labels)
    square = float(np.mean(errors**2))
    metrics = {"mae": float(np.abs(errors).mean()), "rmse": math.sqrt(square)}
    return {"r2": 1 - square / float(np.var(labels))} | metrics if np.ptp(labels) else metrics
