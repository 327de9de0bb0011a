"""Compare two sets of boxes. Their order is no fault, and nor is a box at a near-tie.

No threshold of the reference is known. So it is asked about the same picture with a little noise
added, and with that noise taken away. A box that it gives for only one of those is at a near-tie.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tritonproof.tasks.detection.boxes import (
    BOX_OUTPUTS,
    CLASS,
    EXTRA,
    LEAST_OVERLAP,
    POSITION,
    SCORE,
    UNREADABLE,
    Boxes,
    as_outputs,
)
from tritonproof.tensors import Array, Arrays, alternatives_of

# Among the expected outputs, these are the numbers that the reference's source compares with.
THRESHOLDS = alternatives_of("box thresholds")
# Among them too, this says what share of the faintest noise's effect may be put down to rounding.
NOISE_SHARE = alternatives_of("box rounding")
_AT_THRESHOLD = 1e-5
# A jump to another box is one-sided, and at least this many times what noise alone moves one.
_JUMP = 4
# Noise moves a rival's score no further than this.
_RIVAL_SCORES = 0.05
# Where the faintest noise changes this share of the boxes, the picture has no one right answer.
_UNSTABLE_SHARE = 1 / 3
_ROUNDED_SHARE = 1 / 8


@dataclass
class BoxErrors:
    """The errors of the boxes in one response."""

    # For each numeric output, in the order of the expected boxes.
    gaps: Arrays = field(default_factory=dict)
    problem: str | None = None
    undefined_rows: int = 0


def with_neighbours(expected: Arrays, answers: Sequence[Arrays]) -> Arrays:
    """Add the reference's answers to pairs of neighbouring requests, as [row, answer, box]."""
    rows = range(len(expected[POSITION]))
    flat = as_outputs([Boxes.in_row(answer, row) for row in rows for answer in answers])
    shaped = {n: a.reshape(len(rows), len(answers), *a.shape[1:]) for n, a in flat.items()}
    return expected | {alternatives_of(name): array for name, array in shaped.items()}


def compare_boxes(expected: Arrays, served: Arrays, significant: Array, exact: bool) -> BoxErrors:
    """Measure each row's boxes. Unless `exact`, a box may be on one side alone."""
    if POSITION not in served:
        why = served[UNREADABLE].flat[0] if UNREADABLE in served else "they are missing"
        return BoxErrors(problem=f"its boxes cannot be read: {why}")
    if len(served[POSITION]) != len(significant):
        return BoxErrors(
            problem=f"it has boxes for {len(served[POSITION])} of {len(significant)} rows"
        )
    numeric = [name for name in (POSITION, SCORE, EXTRA) if name in expected]
    errors = BoxErrors({name: np.zeros(expected[name].shape) for name in numeric})
    for name in (name for name in numeric if not np.isfinite(served[name]).all()):
        errors.problem = f"{name} holds NaN or an infinity"
        return errors
    for row in np.flatnonzero(significant).tolist():
        match = _Match(Boxes.in_row(expected, row), Boxes.in_row(served, row), _ties(expected, row))
        if match.ties.is_unstable:
            errors.undefined_rows += 1
            continue
        for name, gaps in match.gaps().items():
            errors.gaps[name][row, match.ours] = gaps
        errors.problem = errors.problem or (match.problem() if exact else None)
    return errors


def paired(ours: Boxes, theirs: Boxes) -> tuple[Array, Array]:
    """Return the places, on each side, of the boxes that stand for the same objects."""
    from scipy.optimize import linear_sum_assignment

    distances = _distances(ours, theirs)
    scale = np.abs(ours.corners).max(initial=0) or 1
    # A box that a frame has cut to nothing overlaps no other.
    near = max(2e-3 * scale, _rounding_of(theirs.corners))
    fits = (ours.overlaps(theirs) >= LEAST_OVERLAP) | (distances <= near)
    fits &= np.isfinite(distances)
    cost = distances / scale + np.abs(ours.any_scores[:, None] - theirs.any_scores)
    rows, columns = linear_sum_assignment(np.where(fits, np.sqrt(cost), 1e3))
    kept = fits[rows, columns]
    return rows[kept], columns[kept]


def _distances(one: Boxes, other: Boxes) -> Array:
    """How far apart the furthest sides of each pair are. Unlike classes are infinitely far."""
    gaps = np.abs(one.corners[:, None] - other.corners[None]).max(axis=2, initial=0)
    return np.where(one.same_class(other), gaps, np.inf)


def _nearest(one: Boxes, other: Boxes) -> Array:
    return _distances(one, other).min(axis=1, initial=np.inf)


def _alone(one: Boxes, other: Boxes) -> Array:
    """Mark those of the first boxes that have no partner among the others."""
    return ~np.isin(np.arange(len(one)), paired(one, other)[0])


@dataclass(frozen=True)
class _Ties:
    """What shows that the reference could as well have given other boxes for one picture."""

    own: Boxes
    # Each is its answers with some noise added, and with that taken away.
    pairs: Sequence[tuple[Boxes, Boxes]]
    thresholds: Array
    noise_share: float

    @property
    def rounding(self) -> dict[str, float]:
        """How far rounding may move a corner and a score, in a picture that magnifies noise."""
        moves = []
        for answer in self.pairs[0] if self.pairs else ():
            ours, theirs = paired(self.own, answer)
            move = np.full((2, len(self.own)), np.inf)
            move[0, ours] = np.abs(self.own.corners[ours] - answer.corners[theirs]).max(
                axis=1, initial=0
            )
            move[1, ours] = np.abs(self.own.any_scores[ours] - answer.any_scores[theirs])
            moves.append(move)
        # The lesser of the two sides leaves out a jump to another box.
        least = np.nan_to_num(np.min(moves, axis=0), posinf=0) if moves else np.zeros((2, 0))
        return dict(
            zip((POSITION, SCORE), self.noise_share * least.max(axis=1, initial=0), strict=True)
        )

    @property
    def is_unstable(self) -> bool:
        if not self.pairs:
            return False
        changed = [
            _alone(self.own, each).sum() + _alone(each, self.own).sum() for each in self.pairs[0]
        ]
        return bool(min(changed) > max(2, 2 * _UNSTABLE_SHARE * len(self.own)))

    def rivals(self, served: Boxes) -> Array:
        """Mark the served boxes that the reference jumps to, on one side of some noise."""
        marks = np.zeros(len(served), bool)
        away = _nearest(served, self.own)
        is_new = _alone(served, self.own)
        closest = _distances(served, self.own).argmin(axis=1) if self.own else None
        for one, other in (sides for pair in self.pairs for sides in (pair, pair[::-1])):
            near = (_distances(served, one) < away[:, None] / 2) & (served.overlaps(one) > 0.7)
            near &= np.abs(served.any_scores[:, None] - one.any_scores) <= _RIVAL_SCORES
            is_jump = (
                is_new
                if closest is None
                else is_new | (_JUMP * _nearest(self.own, other)[closest] < away)
            )
            marks |= near.any(axis=1) & is_jump
        return marks | (is_new & self._at_threshold(served, self.own))

    def doubtful(self, served: Boxes, rivals: Boxes) -> Array:
        """Mark the reference's boxes that it may lose, or give a rival in place of."""
        marks = (self.own.overlaps(rivals) >= LEAST_OVERLAP).any(axis=1)
        for answer in (each for pair in self.pairs for each in pair):
            marks |= _alone(self.own, answer)
        return marks | self._at_threshold(self.own, served)

    def _at_threshold(self, boxes: Boxes, kept: Boxes) -> Array:
        """A score or an overlap may sit on a threshold, and yet not move with the pixels."""
        is_better = kept.any_scores >= boxes.any_scores[:, None]
        overlaps = (boxes.overlaps(kept) * is_better).max(axis=1, initial=0)
        is_lowest = boxes.any_scores <= self.own.any_scores.min(initial=1) + _AT_THRESHOLD
        values = np.stack([overlaps, np.where(is_lowest, boxes.any_scores, 0)], axis=1)
        return (np.abs(values[..., None] - self.thresholds) <= _AT_THRESHOLD).any(axis=(1, 2))


def _ties(expected: Arrays, row: int) -> _Ties:
    others = {
        n: expected[alternatives_of(n)][row] for n in BOX_OUTPUTS if alternatives_of(n) in expected
    }
    answers = [Boxes.in_row(others, number) for number in range(len(others.get(CLASS, ())))]
    thresholds = expected[THRESHOLDS][row] if THRESHOLDS in expected else np.zeros(0)
    share = float(expected[NOISE_SHARE][row]) if NOISE_SHARE in expected else 0.0
    pairs = list(zip(answers[::2], answers[1::2], strict=True))
    return _Ties(Boxes.in_row(expected, row), pairs, thresholds, share)


class _Match:
    """Pairs one picture's boxes, and sets aside those at near-ties."""

    def __init__(self, own: Boxes, served: Boxes, ties: _Ties) -> None:
        self.ties = ties
        self._own = own
        are_rivals = ties.rivals(served)
        self._served = served.taken(np.flatnonzero(~are_rivals))
        self.ours, self._theirs = paired(own, self._served)
        doubtful = ties.doubtful(served, served.taken(np.flatnonzero(are_rivals)))
        self._missing = np.setdiff1d(np.flatnonzero(~doubtful), self.ours)
        self._added = np.setdiff1d(np.arange(len(self._served)), self._theirs)

    def gaps(self) -> Arrays:
        """Return the errors of the paired boxes."""
        own, served = self._own.taken(self.ours), self._served.taken(self._theirs)
        gaps = {
            POSITION: _position_gaps(
                own.corners, served.corners, _rounding_of(self._served.corners)
            )
        }
        if own.scores is not None:
            gaps[SCORE] = np.abs(own.scores - served.any_scores)
        if own.extra is not None and served.extra is not None and own:
            is_alike = own.extra.shape == served.extra.shape
            gaps[EXTRA] = (
                np.abs(own.extra - served.extra) if is_alike else np.full(own.extra.shape, np.inf)
            )
        rounding = self.ties.rounding
        return {name: np.where(own > rounding.get(name, 0), own, 0) for name, own in gaps.items()}

    def problem(self) -> str | None:
        """Describe the best box that only one side has."""
        lost = self._own.described(self._missing[0]) if self._missing.size else None
        added = self._served.described(self._added[0]) if self._added.size else None
        if lost and added:
            return f"it finds {added}, and not {lost}"
        if lost:
            return f"it does not find {lost}"
        return added and f"it also finds {added}"


def _rounding_of(corners: Array) -> float:
    """Return how far these corners may have been moved, if they were rounded to whole pixels."""
    # In shares, 0 and 1 are the picture's edges.
    if not corners.size or corners.max() <= 1:
        return 0.0
    # Centres and sizes that are whole give corners that are halves.
    return 1.0 if not (corners % 1).any() else 1.5 if not (corners % 0.5).any() else 0.0


def _position_gaps(own: Array, served: Array, rounding: float) -> Array:
    """Where both sides round, a tiny error may tip a few corners over."""
    gaps = np.abs(own - served)
    if not _rounding_of(own):
        return (gaps - rounding).clip(0)
    is_rare = np.count_nonzero(gaps) <= max(1, _ROUNDED_SHARE * gaps.size)
    return np.where(is_rare & (gaps <= rounding), 0, gaps)
