"""Name the usual mistakes of a detector's scripts, from both sides' boxes in a few pictures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tritonproof.tasks.detection.boxes import Boxes, Size
from tritonproof.tasks.detection.matching import paired
from tritonproof.tasks.detection.placing import Placing, misplacing
from tritonproof.tensors import Array

# A box that overlaps a better one by less than this was suppressed by nobody.
_SOME_OVERLAP = 0.05
# An explanation may leave this share of the boxes out, since some are at near-ties.
_MOST = 0.8


@dataclass(frozen=True)
class PictureBoxes:
    """Both sides' boxes in one picture, in its pixels."""

    own: Boxes
    served: Boxes
    size: Size
    # How far two scores may differ, and two corners, and still be the same.
    score_slack: float
    pixel_slack: float

    @cached_property
    def by_score(self) -> tuple[Boxes, Boxes]:
        """The boxes of each side that have the same scores, wherever they are."""
        from scipy.optimize import linear_sum_assignment

        gaps = np.abs(self.own.any_scores[:, None] - self.served.any_scores)
        cost = np.where(gaps <= self.score_slack, gaps, 1) - 1e-9 * self.own.overlaps(self.served)
        ours, theirs = linear_sum_assignment(cost)
        kept = gaps[ours, theirs] <= self.score_slack
        return self.own.taken(ours[kept]), self.served.taken(theirs[kept])

    @cached_property
    def by_place(self) -> tuple[Array, Array]:
        """The places of the boxes that are where the other side has one, of whatever class."""
        own, served = (replace(each, classes=("",) * len(each)) for each in (self.own, self.served))
        ours, theirs = paired(own, served)
        gaps = np.abs(own.corners[ours] - served.corners[theirs]).max(axis=1, initial=0)
        return ours[gaps <= self.pixel_slack], theirs[gaps <= self.pixel_slack]

    @property
    def missing(self) -> Boxes:
        return self.own.taken(np.setdiff1d(range(len(self.own)), self.by_place[0]))

    @property
    def added(self) -> Boxes:
        return self.served.taken(np.setdiff1d(range(len(self.served)), self.by_place[1]))

    @property
    def has_moved_boxes(self) -> bool:
        own, served = self.by_score
        return bool(own) and np.abs(own.corners - served.corners).max() > self.pixel_slack


def has_other_scores(pictures: Sequence[PictureBoxes]) -> bool:
    """Say whether few of the scores in the wrong pictures are the same, as with other pixels."""
    differing = [each for each in pictures if each.missing and each.added]
    same = sum(len(each.by_score[0]) for each in differing)
    return bool(differing) and 2 * same < sum(min(len(e.own), len(e.served)) for e in differing)


def box_mistakes(pictures: Sequence[PictureBoxes]) -> Iterator[str]:
    """Yield a sentence for each mistake that would turn the reference's boxes into those served."""
    if has_other_scores(pictures):
        yield (
            "Its scores differ too, so the network is given other pixels, or has other weights. "
            "Look at the letterbox's margin, its colour and the resizing."
        )
        return
    if moved := [each for each in pictures if each.has_moved_boxes]:
        yield misplacing([Placing(*each.by_score, each.size, each.pixel_slack) for each in moved])
        return
    yield from _relabelling(pictures)
    missing = [each for each in pictures if each.missing]
    added = [each for each in pictures if each.added]
    # A box that is wrongly lost may let a worse one through, and the other way round.
    if _MOST * len(missing) > len(added):
        yield from _losing(pictures, missing)
    elif _MOST * len(added) > len(missing):
        yield from _adding(pictures, added)


def _relabelling(pictures: Sequence[PictureBoxes]) -> Iterator[str]:
    pairs: list[tuple[str, str]] = []
    score_gaps = []
    for each in pictures:
        own, served = each.own.taken(each.by_place[0]), each.served.taken(each.by_place[1])
        pairs += zip(own.classes, served.classes, strict=True)
        score_gaps += (np.abs(own.any_scores - served.any_scores) > each.score_slack).tolist()
    if any(ours != theirs for ours, theirs in pairs):
        are_numbers = all(name.isdecimal() for pair in pairs for name in pair)
        steps = {int(theirs) - int(ours) for ours, theirs in pairs} if are_numbers else set()
        if len(steps) == 1:
            yield f"Its boxes are right, and each class's number is off by {steps.pop():+}."
        else:
            yield "Its boxes are right, and its classes are in another order."
    elif score_gaps and np.mean(score_gaps) >= _MOST:
        yield "Its boxes are in the right places, with other scores."


def _losing(pictures: Sequence[PictureBoxes], short: Sequence[PictureBoxes]) -> Iterator[str]:
    most = max(len(each.served) for each in pictures)
    if not most:
        yield "It finds nothing at all."
        return
    best_lost = max(each.missing.any_scores.max() for each in short)
    lowest = min(each.served.any_scores.min(initial=np.inf) for each in pictures)
    are_last = all(
        each.missing.any_scores.max() <= each.served.any_scores.min(initial=1) for each in short
    )
    if are_last and best_lost >= lowest and all(len(each.served) == most for each in short):
        yield f"It gives at most {most} boxes. If that is meant, add --option max_boxes={most}."
    elif best_lost < lowest:
        yield f"Its score threshold is higher: it drops boxes that score up to {best_lost:.2f}."
    elif found := _suppressed([(each.missing, each.served) for each in short]):
        is_across, overlaps = found
        yield (
            "It suppresses overlapping boxes across classes, and the reference only within a class."
            if is_across
            else f"Its overlap threshold is lower: it suppresses at an IoU of {min(overlaps):.2f}."
        )


def _adding(pictures: Sequence[PictureBoxes], long: Sequence[PictureBoxes]) -> Iterator[str]:
    best_added = max(each.added.any_scores.max() for each in long)
    lowest = min(each.own.any_scores.min(initial=np.inf) for each in pictures)
    if best_added < lowest:
        least = min(each.added.any_scores.min() for each in long)
        yield f"Its score threshold is lower: it keeps boxes that score down to {least:.2f}."
    elif found := _suppressed([(each.added, each.served) for each in long]):
        is_across, overlaps = found
        yield (
            "It suppresses overlapping boxes only within a class, and the reference across classes."
            if is_across
            else "Its suppression is missing, or its overlap threshold is higher: it keeps boxes "
            f"with an IoU of {max(overlaps):.2f}."
        )


def _suppressed(sets: Sequence[tuple[Boxes, Boxes]]) -> tuple[bool, list[float]] | None:
    """If each first box overlaps a better one, say whether of another class, and by how much."""
    within: list[float] = []
    across: list[float] = []
    for boxes, kept in sets:
        overlaps = boxes.overlaps(kept) * (kept.any_scores > boxes.any_scores[:, None])
        same = boxes.same_class(kept)
        within += (overlaps * same).max(axis=1, initial=0).tolist()
        across += (overlaps * ~same).max(axis=1, initial=0).tolist()
    is_across = np.mean(np.greater(across, within)) >= _MOST
    overlaps = np.array(across if is_across else within)
    telling = overlaps[overlaps > _SOME_OVERLAP]
    return (bool(is_across), telling.tolist()) if len(telling) >= _MOST * len(overlaps) else None
