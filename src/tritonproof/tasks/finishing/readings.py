"""The usual forms of a classifier's answer, and how each follows from the logits."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tritonproof.tasks.finishing.items import expected_items, parse_items
from tritonproof.tensors import Array, as_text

# No served list of classes is checked past this rank.
_MAX_RANKED = 100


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
    # Whether each class has a probability of its own, as with several labels or only one.
    independent: bool
    # Classes whose logits are this close may come in either order.
    tie: float

    @property
    def probabilities(self) -> Array:
        return sigmoid(self.values) if self.independent else softmax(self.values)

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

    kind: Literal["float", "integer", "text"]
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
    sums_to_one = like.independent or np.allclose(values.sum(-1, dtype=float), 1, atol=0.02)
    return bool(_are_shares(values, like) and sums_to_one)


def _ranked_items(logits: Logits, _: int) -> Finished:
    texts = []
    rights = []
    slack = min(logits.tie, 1)
    for row, order, shares in zip(logits.values, logits.order, logits.probabilities, strict=True):
        items = [
            {
                "label": [logits.names[n], int(n)],
                "score": [float(shares[n]) - slack, float(shares[n]) + slack],
                "rank": [
                    int((row > row[n] + logits.tie).sum()),
                    int((row >= row[n] - logits.tie).sum()) - 1,
                ],
            }
            for n in order[:_MAX_RANKED]
        ]
        sure = items[0]["rank"] == [0, 0]
        texts.append(
            json.dumps([{"label": logits.names[order[0]], "score": float(shares[order[0]])}])
        )
        rights.append(expected_items(items[:sure], items[sure:], max(len(row) - _MAX_RANKED, 0)))
    return np.array(texts)[:, None], np.array(rights)[:, None]


def are_items(values: Array, like: object = None) -> bool:
    """Say whether served strings are lists or objects in JSON."""
    return all(parse_items(text) is not None for text in as_text(values).ravel().tolist())


_SHARE_WORDS = ("prob", "softmax", "sigmoid", "conf")
_CLASS_WORDS = ("label", "class", "pred", "tag", "top", "ind", "id")
# Of the readings that fit an output, the first is taken unless its values or the reference's tell.
READINGS = {
    "log-probabilities": Reading(
        "float",
        "all",
        lambda x, _: (
            -np.logaddexp(0, -x.values) if x.independent else log_softmax(x.values),
            None,
        ),
        lambda values, like: (
            not like.independent and _are_probabilities(np.exp(np.minimum(values, 1)), like)
        ),
        ("logprob", "log_prob", "log_softmax"),
    ),
    "probabilities": Reading(
        "float", "all", lambda x, _: (x.probabilities, None), _are_probabilities, _SHARE_WORDS
    ),
    "logits": Reading("float", "all", lambda x, _: (x.values, None), words=("logit",)),
    "second-probability": Reading(
        "float", "one", lambda x, _: (x.probabilities[..., 1:], None), _are_shares, _SHARE_WORDS
    ),
    "scores": Reading(
        "float", "best", lambda x, k: (x.top(x.probabilities, k), None), _are_shares, _SHARE_WORDS
    ),
    "top-logits": Reading(
        "float", "best", lambda x, k: (x.top(x.values, k), None), words=("logit",)
    ),
    "class-ids": Reading(
        "integer",
        "best",
        lambda x, k: (x.order[..., :k], x.ties(k, range(len(x.names)))),
        lambda values, like: bool(((values >= 0) & (values < len(like.names))).all()),
        _CLASS_WORDS,
    ),
    "labels": Reading(
        "text",
        "best",
        lambda x, k: (np.array(x.names)[x.order[..., :k]], x.ties(k, x.names)),
        lambda values, like: bool(np.isin(as_text(values), like.names).any()),
        _CLASS_WORDS,
    ),
    "ranked-json": Reading("text", "one", _ranked_items, are_items, (*_CLASS_WORDS, "result")),
}
