"""The boxes that a detector finds in one picture, and how they travel among a request's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tritonproof.tensors import Array, Arrays

# Whatever a deployment's layout, its boxes are compared as these outputs. Each is [row, box, ...].
POSITION = "box position"
SCORE = "box score"
CLASS = "box class"
EXTRA = "box extra"
BOX_OUTPUTS = (POSITION, SCORE, CLASS, EXTRA)
# In their place, this says why a response could not be read.
UNREADABLE = "box problem"
# The class of every box, where a detector gives none. That of padding is "".
ONLY_CLASS = "object"
# Two boxes of one class are the same object if they share this much of their joint area.
LEAST_OVERLAP = 0.5

Size = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Boxes:
    """The objects in one picture."""

    classes: tuple[str, ...]
    # Each row is xmin, ymin, xmax and ymax.
    corners: Array
    scores: Array | None = None
    # Further numbers for each box, such as key points.
    extra: Array | None = None
    # Whether the corners are in the picture's own pixels, and not in shares of its sides.
    in_pixels: bool = False
    # Those that score no higher are candidates, which count only towards mAP.
    threshold: float = -np.inf

    @classmethod
    def of(cls, classes: Sequence[Any], corners: Any, scores: Any = None, **more: Any) -> "Boxes":
        """Make them from plain lists."""
        scores = None if scores is None else np.asarray(scores, float)
        return cls(
            tuple(map(str, classes)), np.reshape(corners, (-1, 4)).astype(float), scores, **more
        )

    @classmethod
    def in_row(cls, outputs: Arrays, row: Any = ...) -> "Boxes":
        """Return those of one row of the outputs, or of outputs that are one row."""
        classes = outputs[CLASS][row]
        real = classes != ""
        scores, extra = (outputs[n][row][real] if n in outputs else None for n in (SCORE, EXTRA))
        return cls(tuple(classes[real].tolist()), outputs[POSITION][row][real], scores, extra)

    def __len__(self) -> int:
        return len(self.classes)

    def __str__(self) -> str:
        return ", ".join(sorted(self.confident.classes)) or "nothing"

    @property
    def confident(self) -> "Boxes":
        """Those that score above the threshold."""
        return self.taken(np.flatnonzero(self.any_scores > self.threshold))

    @property
    def any_scores(self) -> Array:
        """The scores, which are 1 for a detector that gives none."""
        return np.ones(len(self)) if self.scores is None else self.scores

    def taken(self, places: Any) -> "Boxes":
        """Return those at these places."""
        places = np.asarray(places, int)
        return replace(
            self,
            classes=tuple(self.classes[place] for place in places),
            corners=self.corners[places],
            scores=None if self.scores is None else self.scores[places],
            extra=None if self.extra is None else self.extra[places],
        )

    def scaled(self, size: Size, in_pixels: bool) -> "Boxes":
        """Return the same boxes in the pixels, or in shares, of a picture of that size."""
        if in_pixels == self.in_pixels:
            return self
        sides = np.tile(size, 2)
        corners = self.corners * sides if in_pixels else self.corners / sides
        return replace(self, corners=corners, in_pixels=in_pixels)

    def overlaps(self, other: "Boxes") -> Array:
        """Return the intersection over the union of each of these with each of the others."""
        one, two = self.corners[:, None], other.corners[None]
        inner = np.minimum(one[..., 2:], two[..., 2:]) - np.maximum(one[..., :2], two[..., :2])
        with np.errstate(all="ignore"):
            shared = inner.clip(0).prod(axis=2)
            areas = sum((each[..., 2:] - each[..., :2]).clip(0).prod(axis=2) for each in (one, two))
            return np.nan_to_num(shared / (areas - shared), posinf=0, neginf=0)

    def same_class(self, other: "Boxes") -> Array:
        """Mark each pair of one of these and one of the others that has one class."""
        return np.array(self.classes, str)[:, None] == np.array(other.classes, str)

    def f1(self, other: "Boxes") -> float:
        """Pair the objects of two sets, in any order, and return the share that found a partner."""
        return _paired_share(self.confident, other.confident, by_overlap=False)

    def likeness(self, other: "Boxes") -> float:
        """Return the same share, where a pair counts only as far as it overlaps."""
        return _paired_share(self.confident, other.confident, by_overlap=True)

    def described(self, place: int) -> str:
        """Return one box in a few words."""
        name = self.classes[place]
        kind = f"class {name}" if name.isdecimal() else repr(name)
        score = "" if self.scores is None else f" with the score {self.scores[place]:.3g}"
        return f"{kind}{score} at ({', '.join(f'{each:.4g}' for each in self.corners[place])})"


def _paired_share(one: Boxes, other: Boxes, by_overlap: bool) -> float:
    from scipy.optimize import linear_sum_assignment

    if not (one and other):
        return float(not (one or other))
    overlaps = one.overlaps(other) * one.same_class(other)
    worth = overlaps if by_overlap else overlaps >= LEAST_OVERLAP
    return (
        2
        * float(worth[linear_sum_assignment(worth, maximize=True)].sum())
        / (len(one) + len(other))
    )


def as_outputs(rows: Sequence[Boxes]) -> Arrays:
    """Return the boxes of each row of a request as outputs, padded to one length."""
    most = max(map(len, rows))

    def padded(arrays: Sequence[Array]) -> Array:
        inner = max((array.shape[1:] for array in arrays), key=np.prod)
        table = np.zeros((len(arrays), most, *inner), np.result_type(*arrays))
        for row, array in zip(table, arrays, strict=True):
            row[: len(array)] = array.reshape(len(array), *inner)
        return table

    outputs = {POSITION: padded([each.corners for each in rows])}
    for name, field in ((SCORE, "scores"), (EXTRA, "extra")):
        if getattr(rows[0], field) is not None:
            outputs[name] = padded([getattr(each, field) for each in rows])
    return outputs | {CLASS: padded([np.array(each.classes, str) for each in rows])}
