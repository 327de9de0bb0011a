"""Name the mistake that puts the right boxes in the wrong places."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from tritonproof.tasks.detection.boxes import Boxes, Size
from tritonproof.tasks.detection.layouts import corners_from
from tritonproof.tensors import Array

# A mistake must explain this share of the pictures, since some boxes are at near-ties.
_MOST = 0.8
_SWAPPED = [1, 0, 3, 2]
_FORMAT_WORDS = {"cxcywh": "centres and sizes", "xywh": "a corner and a size"}
# Networks take sides that can be halved several times.
_STRIDE = 8


class Placing:
    """One picture's boxes on each side, in pairs. Each method names a mistake, if that fits."""

    def __init__(self, own: Boxes, served: Boxes, size: Size, slack: float) -> None:
        self._own = own.corners
        self._served = served.corners
        self._size = size
        self._sides = np.tile(size, 2)
        self._slack = 2 * slack
        self._where = "in a picture of {} × {}".format(*size)

    def swap(self) -> str | None:
        known = self._inside(self._own)[:, _SWAPPED] & self._inside(self._served)
        advice = "If its boxes are meant to be so, read them as yxyx with --reading."
        return (
            f"x and y are swapped. {advice}" if self._fits(self._own[:, _SWAPPED], known) else None
        )

    def format(self) -> str | None:
        for format, words in _FORMAT_WORDS.items():
            if self._is_own(corners_from(format, self._served)):
                return f"It gives {words} in place of corners."
        is_shares = self._is_own(self._served * self._sides)
        return "It gives shares of the picture in place of pixels." if is_shares else None

    def clipping(self) -> str | None:
        if self._is_own(self._served.clip(0, self._sides)):
            return "Its boxes are not clipped to the picture, as the reference's are."
        is_clipped = self._fits(self._own.clip(0, self._sides), np.ones(self._own.shape, bool))
        return (
            "Its boxes are clipped to the picture, and the reference's are not."
            if is_clipped
            else None
        )

    def frame(self) -> str | None:
        fitting = (words for made, words in self._frames() if self._fits(made, self._known))
        return next(
            (f"Its boxes are left in the network's frame, {each}." for each in fitting), None
        )

    def margin(self) -> str | None:
        shift = self._by_axis(self._served - self._own, 0)
        words = f"shifted by {_pair(shift)} pixels {self._where}, so look at the letterbox's margin"
        return f"Its boxes are {words}." if self._fits(self._own + shift, self._known) else None

    def scale(self) -> str | None:
        with np.errstate(all="ignore"):
            scale = self._by_axis(self._served / self._own, 1)
        words = f"scaled by {_pair(scale)} {self._where}, so look at the letterbox's scale"
        return f"Its boxes are {words}." if self._fits(self._own * scale, self._known) else None

    def scale_and_margin(self) -> str | None:
        scale, shift = np.tile(np.transpose([self._line(axis) for axis in (0, 1)]), 2)
        if not self._fits(self._own * scale + shift, self._known):
            return None
        return (
            f"Its boxes are scaled by {_pair(scale)} and shifted by {_pair(shift)} pixels "
            f"{self._where}, so look at the letterbox's scale and margin."
        )

    @cached_property
    def _known(self) -> Array:
        """The coordinates that neither side has clipped."""
        return self._inside(self._own) & self._inside(self._served)

    def _inside(self, corners: Array) -> Array:
        return np.abs(corners[..., None] - (0, *self._size)).min(axis=2) > self._slack

    def _fits(self, made: Array, known: Array) -> bool:
        return bool(known.any() and (np.abs(made - self._served)[known] <= self._slack).all())

    def _is_own(self, corners: Array) -> bool:
        return bool(np.abs(corners - self._own).max() <= self._slack)

    def _frames(self) -> Iterator[tuple[Array, str]]:
        """Yield the boxes as they would be in a network's square, in each way of filling that."""
        longest = max(self._size)
        margins = (longest - self._sides) / 2
        forms = (
            ((self._own + margins) / longest, "with the letterbox's margin and scale"),
            (self._own / longest, "with the letterbox's scale"),
            (self._own / self._sides, "and are not scaled back"),
        )
        if not self._known.any():
            return
        for shares, words in forms:
            guess = np.median(self._served[self._known] / shares[self._known])
            side = _STRIDE * round(guess / _STRIDE)
            if side > 0 and side != longest:
                # A margin is rounded to a whole number of the network's pixels.
                rounding = self._by_axis(self._served - shares * side, 0).clip(-1, 1) * (
                    margins > 0
                )
                yield shares * side + rounding, f"a square of {side} pixels, {words}"

    def _by_axis(self, values: Array, neutral: float) -> Array:
        parts = (values[:, axis::2][self._known[:, axis::2]] for axis in (0, 1))
        return np.tile([np.median(part) if part.size else neutral for part in parts], 2)

    def _line(self, axis: int) -> tuple[float, float]:
        own, served = (
            each[:, axis::2][self._known[:, axis::2]] for each in (self._own, self._served)
        )
        if len(np.unique(own)) < 2:
            return 1.0, float(np.median(served - own)) if own.size else 0.0
        slope, offset = np.polyfit(own, served, 1)
        return float(slope), float(offset)


# The more particular mistakes come first, since the last one explains most of the others too.
_MISTAKES = (
    Placing.swap,
    Placing.format,
    Placing.clipping,
    Placing.frame,
    Placing.margin,
    Placing.scale,
    Placing.scale_and_margin,
)


def misplacing(pictures: Sequence[Placing]) -> str:
    """Describe the mistake that explains most pictures. Each may have a margin of its own."""
    for mistake in _MISTAKES:
        found = list(filter(None, map(mistake, pictures)))
        if len(found) >= _MOST * len(pictures):
            return found[0]
    return "Its scores are right, so the boxes go wrong on their way back into the picture."


def _pair(values: Array) -> str:
    return f"({round(values[0], 2) + 0:.4g}, {round(values[1], 2) + 0:.4g})"
