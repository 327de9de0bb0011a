"""The usual forms of a classifier's answer, and how each follows from the logits."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from tritonproof.tasks.finishing.items import NEEDS, expected_items
from tritonproof.tasks.finishing.json_answers import JsonAnswer
from tritonproof.tensors import Array, as_text

# Scores are probabilities that sum to 1, a probability for each class, or a regression's values.
ScoreKind = Literal["exclusive", "independent", "values"]


def softmax(logits: Array, axis: int = -1) -> Array:
    """Return probabilities that sum to 1 along the axis."""
    with np.errstate(invalid="ignore"):
        powers = np.exp(logits - logits.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def sigmoid(logits: Array) -> Array:
    """Return a probability for each logit on its own."""
    return np.exp(-np.logaddexp(0, -logits))


def log_softmax(logits: Array) -> Array:
    """Return the logarithms of `softmax`, with no underflow."""
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


@dataclass(frozen=True)
class Logits:
    """A batch's logits, with the classes on the last axis, and what is needed to finish them."""

    values: Array
    names: Sequence[str]
    # Gives the scores that the model's library makes of logits.
    scoring: Callable[[Array], Array]
    kind: ScoreKind
    # Classes whose logits are this close may come in either order.
    tie: float
    # Where each class has a probability of its own, those above this are the answer.
    threshold: float = 0.5
    # The request's texts, which an answer may repeat.
    texts: Sequence[Array] = ()

    @cached_property
    def scores(self) -> Array:
        return self.scoring(self.values)

    @property
    def order(self) -> Array:
        return np.argsort(-self.values, axis=-1, kind="stable")

    def top(self, values: Array, count: int) -> Array:
        """Return the values of the best classes, the best first."""
        return np.take_along_axis(values, self.order[..., :count], -1)

    def ties(self, count: int, names: Sequence[object]) -> Array:
        """For each of the best places, list in JSON the names that may rightly stand there."""
        best = self.top(self.values, count)
        if np.isinf(self.tie):
            return np.full(best.shape, "null")
        near = np.abs(self.values[..., None, :] - best[..., None]) <= self.tie
        rows = near.reshape(-1, len(names))
        return np.reshape(
            [json.dumps([names[n] for n in np.flatnonzero(r).tolist()]) for r in rows], best.shape
        )


# An output, and for one that is no float, the other answers that are right.
Finished = tuple[Array, Array | None]


@dataclass(frozen=True)
class Reading:
    """One thing that an output of a classifier may hold."""

    # The kinds of tensor that may hold it.
    kinds: tuple[Literal["float", "integer", "text"], ...]
    # It has a value for "all" classes, for the "best" few, or just "one".
    width: Literal["all", "best", "one"]
    # From the logits and the output's width.
    make: Callable[[Logits, int], Finished]
    # Whether served values could be such, given the logits' settings.
    could_be: Callable[[Array, Logits], bool] = lambda values, like: True
    # Words in an output's name that point to it.
    words: tuple[str, ...] = ()


def _are_shares(values: Array, like: Logits) -> bool:
    return bool(((values >= 0) & (values <= 1.01)).all())


def _are_probabilities(values: Array, like: Logits) -> bool:
    sums_to_one = like.kind == "independent" or np.allclose(
        values.sum(-1, dtype=float), 1, atol=0.02
    )
    return bool(_are_shares(values, like) and sums_to_one)


def _ranked_items(logits: Logits, _: int) -> Finished:
    answers = [_ranked_row(logits, row) for row in range(len(logits.values))]
    shown, right = np.array(answers).T
    return shown[:, None], right[:, None]


def _ranked_row(logits: Logits, row: int) -> tuple[str, str]:
    """Return one row's answer in JSON, and what a right answer must and may hold."""
    values = logits.values[row].astype(float)
    scores = logits.scores[row].tolist()
    rising = np.sort(values)
    earliest = len(values) - np.searchsorted(rising, values + logits.tie, "right")
    latest = len(values) - np.searchsorted(rising, values - logits.tie, "left") - 1
    slack = min(logits.tie, 1)
    required = []
    optional = []
    shown: list[dict[str, Any]] = []
    for number in logits.order[row].tolist():
        score = scores[number]
        item: dict[str, list[Any]] = {
            "label": [logits.names[number], number],
            "score": [score - slack, score + slack],
            "logit": [values[number] - slack, values[number] + slack],
        }
        if logits.kind == "exclusive":
            item["rank"] = [int(earliest[number]), int(latest[number])]
            is_required = latest[number] == 0
        elif logits.kind == "independent" and len(values) > 1:
            is_required = score > logits.threshold + slack
            # A label that was not chosen may be listed only with the score that says so.
            if score < logits.threshold - slack:
                item[NEEDS] = ["score"]
        else:
            is_required = True
            item[NEEDS] = ["score"]
        if is_required or not shown:
            shown.append({"label": logits.names[number], "score": score})
        if is_required:
            required.append(item)
        else:
            optional.append(item)
    echo = [text for array in logits.texts for text in array[row].ravel().tolist()]
    least = int(logits.kind == "exclusive")
    right = expected_items(required, optional, echo=echo, classes=logits.names, least=least)
    return json.dumps(shown), right


def _flags(logits: Logits, _: int) -> Finished:
    """Mark each class that is chosen. One that is near the line may go either way."""
    values = logits.values
    if logits.kind == "exclusive":
        chosen = values == values.max(-1, keepdims=True)
        near = values >= values.max(-1, keepdims=True) - logits.tie
        near &= near.sum(-1, keepdims=True) > 1
    else:
        chosen = logits.scores > logits.threshold
        near = np.abs(logits.scores - logits.threshold) <= logits.tie / 4
    return chosen.astype(np.int64), np.where(near, "[0, 1]", "[]")


def _are_flags(values: Array, like: Logits) -> bool:
    return like.kind != "values" and bool(np.isin(values, (0, 1)).all())


def are_items(values: Array, like: Logits) -> bool:
    """Say whether served strings are lists or objects in JSON, of which one names a class."""
    kinds = {spelling for name in like.names for spelling in (name, name.split("-", 1)[-1])}
    answers = [JsonAnswer.read(text, like.names) for text in as_text(values).ravel().tolist()]
    if None in answers:
        return False
    given = [
        v
        for each in answers
        if each
        for listed in each.lists
        for item in listed.items
        for v in item
    ]
    labels = (v for v in given if v.value in kinds or (v.field == "label" and type(v.value) is int))
    # One class's name is no part of its answer.
    return not given or len(like.names) == 1 or any(labels)


_SHARE_WORDS = ("prob", "softmax", "sigmoid", "conf")
_CLASS_WORDS = ("label", "class", "pred", "tag", "top", "ind", "id")
# Of the readings that fit an output, the first is taken unless its values or the reference's tell.
READINGS = {
    "log-probabilities": Reading(
        ("float",),
        "all",
        lambda x, _: (
            -np.logaddexp(0, -x.values) if x.kind == "independent" else log_softmax(x.values),
            None,
        ),
        lambda values, like: (
            like.kind == "exclusive" and _are_probabilities(np.exp(np.minimum(values, 1)), like)
        ),
        ("logprob", "log_prob", "log_softmax"),
    ),
    "probabilities": Reading(
        ("float",), "all", lambda x, _: (x.scores, None), _are_probabilities, _SHARE_WORDS
    ),
    "logits": Reading(("float",), "all", lambda x, _: (x.values, None), words=("logit",)),
    "second-probability": Reading(
        ("float",), "one", lambda x, _: (x.scores[..., 1:], None), _are_shares, _SHARE_WORDS
    ),
    "scores": Reading(
        ("float",), "best", lambda x, k: (x.top(x.scores, k), None), _are_shares, _SHARE_WORDS
    ),
    "top-logits": Reading(
        ("float",), "best", lambda x, k: (x.top(x.values, k), None), words=("logit",)
    ),
    "class-ids": Reading(
        ("integer",),
        "best",
        lambda x, k: (x.order[..., :k], x.ties(k, range(len(x.names)))),
        lambda values, like: bool(((values >= 0) & (values < len(like.names))).all()),
        _CLASS_WORDS,
    ),
    "flags": Reading(("integer", "float"), "all", _flags, _are_flags, (*_CLASS_WORDS, "flag")),
    "labels": Reading(
        ("text",),
        "best",
        lambda x, k: (np.array(x.names)[x.order[..., :k]], x.ties(k, x.names)),
        lambda values, like: bool(np.isin(as_text(values), like.names).any()),
        _CLASS_WORDS,
    ),
    "ranked-json": Reading(("text",), "one", _ranked_items, are_items, (*_CLASS_WORDS, "result")),
}
