"""A model's answers to some rows that were each sent alone, as the standard for its later ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from tritonproof.reports.wording import brief
from tritonproof.tensors import Array, Arrays, is_text, storable

# A quantised model's answer moves with its batch, so a row is judged by how far apart the answers
# to different rows are. It has moved if it is off by this share of that.
_MOVED = 0.25
_LEAST_SHARE = 0.02
# A near-tie may move a few rows far, and a fault moves more.
_MOST_MOVED = 0.25
_FP32_SHARE = 1e-3
# Fewer values than this may be far off by chance.
_TELLING_VALUES = 8
_MOSTLY_DISTINCT = 0.8


def distance(one: Array, other: Array) -> float:
    """Return the root mean square of two answers' difference. A batch may pad either at one end."""
    if one.ndim != other.ndim or is_text(one) != is_text(other):
        return np.inf
    shared = np.minimum(one.shape, other.shape)
    if not shared.all():
        return 0.0
    ends = ([slice(size) for size in shared], [slice(-size, None) for size in shared])
    return min(_distance(one[tuple(end)], other[tuple(end)]) for end in ends)


def _distance(one: Array, other: Array) -> float:
    if one.dtype.kind != "f":
        return float(np.any(one != other))
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.where(
            (one == other) | (np.isnan(one) & np.isnan(other)), 0, one - other.astype(float)
        )
        return float(np.nan_to_num(np.sqrt(np.mean(gaps**2)), nan=np.inf, posinf=np.inf))


@dataclass(frozen=True)
class Mismatch:
    """A row whose answer is not the one that it got alone."""

    # Its place among the rows that were judged.
    place: int
    problem: str


@dataclass(frozen=True)
class LoneAnswers:
    """One response for each row."""

    answers: Sequence[Arrays]
    # Whether the user has said that the model computes in fp32, so that no row may move.
    is_exact: bool

    @cached_property
    def allowed(self) -> dict[str, float]:
        """How far each output may be from its lone answer without having moved."""
        allowed = {}
        for name, first in self.answers[0].items():
            values = first[np.isfinite(first)].astype(float) if first.dtype.kind == "f" else None
            if values is None or not values.size:
                allowed[name] = 0.0
                continue
            size = float(np.sqrt(np.mean(values**2)))
            loose = max(_MOVED * self._usual_distance(name), _LEAST_SHARE * size)
            allowed[name] = _FP32_SHARE * size if self.is_exact else loose
        return allowed

    def mismatch(self, rows: Sequence[tuple[int, Arrays]]) -> Mismatch | None:
        """Judge later answers together. Each comes with the number of its row."""
        for name in self.allowed:
            moved = []
            for place, (number, outputs) in enumerate(rows):
                if (name in outputs) != (name in self.answers[number]):
                    return Mismatch(place, f"'{name}' is missing from one of two responses")
                if name not in outputs:
                    continue
                error = distance(outputs[name], self.answers[number][name])
                # A batch may pad an answer, and may not cut it.
                if outputs[name].size < self.answers[number][name].size:
                    moved.append((0.0, place))
                elif error > self.allowed[name]:
                    if self._is_anothers(name, outputs[name], error):
                        return Mismatch(place, f"'{name}' is the answer to another row")
                    moved.append((error, place))
            if moved and self._is_fault(name, max(moved)[0], len(moved) / len(rows)):
                error, place = max(moved)
                by = f" by {brief(error)}" if error and self.allowed[name] else ""
                count = f"{len(moved)} of {len(rows)} rows"
                return Mismatch(place, f"'{name}' differs{by} from its first answer, in {count}")
        return None

    def _outputs(self, name: str) -> list[Array]:
        return [each[name] for each in self.answers if name in each]

    def _usual_distance(self, name: str) -> float:
        gaps = [distance(*pair) for pair in pairwise(self._outputs(name))]
        finite = [each for each in gaps if 0 < each < np.inf]
        return float(np.median(finite)) if finite else 0.0

    def _is_anothers(self, name: str, served: Array, error: float) -> bool:
        outputs = self._outputs(name)
        distinct = {storable(each).tobytes() for each in outputs}
        if len(distinct) < max(_MOSTLY_DISTINCT * len(outputs), _TELLING_VALUES):
            return False
        return min(distance(served, each) for each in outputs) <= _FP32_SHARE * min(error, 1e30)

    def _is_fault(self, name: str, largest: float, share: float) -> bool:
        first = self.answers[0][name]
        is_telling = first.dtype.kind == "f" and first.size >= _TELLING_VALUES
        is_far = is_telling and largest * _MOVED > self.allowed[name]
        return self.is_exact or is_far or share > _MOST_MOVED
