"""Work out a detector's layout from the names, shapes and values of some of its answers."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np

from tritonproof.tasks.detection.boxes import Boxes, Size
from tritonproof.tasks.detection.json_boxes import unpacked
from tritonproof.tasks.detection.layouts import SHARES, BoxLayout, is_within
from tritonproof.tensors import Array, Arrays, as_text, is_text

# `yxyx` is left out, since it cannot be told from the fault of swapping x and y.
_GUESSED_FORMATS = ("xyxy", "cxcywh", "xywh")
_NAMES = {
    "box": "box|det|rect|xyxy|xywh",
    "count": "num|count|valid|^n_",
    "score": "score|conf|prob",
    "class": "class|label|cls|categ",
}
# Anything wider or longer is a network's own output, from before suppression.
_MOST_COLUMNS = 64
_MOST_BOXES = 2000
# A box in shares may stick out of its picture, and none in pixels is this small.
_LARGEST_SHARE = 3
# A layout is taken in place of the likeliest only if its boxes fit this well.
_CLEAR_FIT = 0.9
_SAMPLE_EXAMPLES = 16
_TELLING_BOXES = 8


def sample_of(examples: Sequence[Any], turn: int = 0) -> Sequence[Any]:
    """Return some examples from all through the data. Each turn gives others."""
    return examples[turn :: _stride(examples)][:_SAMPLE_EXAMPLES]


def _stride(examples: Sequence[Any]) -> int:
    return math.ceil(len(examples) / _SAMPLE_EXAMPLES)


def answered_sample(
    examples: Sequence[Any], ask: Callable[[Any], tuple[Arrays, Size] | None]
) -> tuple[list[Any], "LayoutGuesser"]:
    """Ask until some answers hold boxes, which may be rare. Return those examples and answers."""
    asked: list[Any] = []
    guesser = LayoutGuesser([], [])
    for turn in range(_stride(examples)):
        answered = [(each, given) for each in sample_of(examples, turn) if (given := ask(each))]
        fresh = LayoutGuesser([a for _, (a, _) in answered], [size for _, (_, size) in answered])
        if not asked or fresh.count_boxes():
            asked += [each for each, _ in answered]
            guesser = LayoutGuesser(
                [*guesser.answers, *fresh.answers], [*guesser.sizes, *fresh.sizes]
            )
        if guesser.count_boxes() >= _TELLING_BOXES:
            break
    return asked, guesser


@dataclass(frozen=True)
class LayoutGuesser:
    """Holds some answers, each for one picture of a known size."""

    answers: Sequence[Arrays]
    sizes: Sequence[Size]

    def layouts(self) -> list[BoxLayout]:
        """Return the layouts that could be the detector's, the likeliest first."""
        carrier = self._carrier()
        if carrier is None:
            return []
        width = self._arrays[carrier][0].shape[-1]
        counts = [own[carrier].size // width if carrier in own else 0 for own in self._unpacked]
        others: dict[str, str] = {}
        # An output whose name says what it holds has the first claim.
        for name in sorted(self._arrays, key=lambda each: not _named_field(each)):
            field = None if name == carrier else self._field_of(name, counts)
            if field and (field == "extra" or _kind(field) not in map(_kind, others.values())):
                others[name] = field
        readings = _readings(self._table(carrier), set(map(_kind, others.values())))
        found = [BoxLayout(((carrier, each), *others.items())) for each in readings]
        readable = [each for each in found if self.read(each) is not None]
        return sorted(readable, key=self._oddness) or found[:1]

    def count_boxes(self) -> int:
        """Count the boxes in all the answers, whatever their layout."""
        carrier = self._carrier()
        return len(self._table(carrier)) if carrier else 0

    def _table(self, carrier: str) -> Array:
        arrays = self._arrays[carrier]
        table = np.concatenate([array.reshape(-1, arrays[0].shape[-1]) for array in arrays])
        return table[np.isfinite(table).all(axis=1) & (table > 0).any(axis=1)].astype(float)

    def read(self, layout: BoxLayout) -> list[Boxes] | None:
        """Return each answer's boxes in shares, or None if the layout does not fit them."""
        with suppress(ValueError):
            pairs = zip(self.answers, self.sizes, strict=True)
            return [layout.read(answer).scaled(size, in_pixels=False) for answer, size in pairs]
        return None

    def fitting(
        self, layouts: Sequence[BoxLayout], targets: Sequence[Boxes], fit: float = _CLEAR_FIT
    ) -> BoxLayout:
        """Return the first layout, unless another clearly gives the target boxes."""

        def nearness(layout: BoxLayout) -> float:
            pairs = zip(self.read(layout) or (), targets, strict=False)
            best = [a.overlaps(b).max(axis=0) for a, b in pairs if a and b]
            return float(np.median(np.concatenate(best))) if best else 0.0

        nearest = max(layouts, key=nearness)
        return nearest if nearness(nearest) >= max(fit, nearness(layouts[0]) + 0.02) else layouts[0]

    def unread(self, layout: BoxLayout) -> list[str]:
        """Name the outputs, and the fields of JSON, that hold something besides the boxes."""
        return [name for name in self._arrays if name not in layout.fields]

    @cached_property
    def _unpacked(self) -> list[Arrays]:
        return list(map(unpacked, self.answers))

    @cached_property
    def _arrays(self) -> dict[str, list[Array]]:
        """Each output's arrays, but for the empty lists, which may have lost their shape."""
        found: dict[str, list[Array]] = {}
        for answer in self._unpacked:
            for name, array in answer.items():
                if array.size or array.ndim > 1 or not self._is_json(name):
                    found.setdefault(name, []).append(array)
        return {name: [a for a in own if a.size] or own for name, own in found.items()}

    def _is_json(self, name: str) -> bool:
        texts = (own for answer in self.answers for own in answer if is_text(answer[own]))
        return any(is_within(name, own) for own in texts)

    def _carrier(self) -> str | None:
        def could_be(name: str) -> bool:
            arrays = self._arrays[name]
            widths = {array.shape[-1:] for array in arrays}
            if len(widths) > 1 or not all(widths) or any(map(is_text, arrays)):
                return False
            [(width,)] = widths
            is_short = all(array.size <= _MOST_BOXES * width for array in arrays)
            return 4 <= width <= _MOST_COLUMNS and is_short and not _named_field(name)

        def rank(name: str) -> tuple[bool, int, bool]:
            like = self._arrays[name][0]
            return like.shape[-1] <= 7, like.ndim, bool(re.search(_NAMES["box"], name.lower()))

        return max(filter(could_be, self._arrays), key=rank, default=None)

    def _field_of(self, name: str, counts: Sequence[int]) -> str | None:
        """Return what an output beside the boxes holds, or None if it is not about them."""
        pairs = [
            (own[name], n) for own, n in zip(self._unpacked, counts, strict=True) if name in own
        ]
        values = np.concatenate([array.ravel() for array in self._arrays[name]])
        named = _named_field(name)
        is_each = all(array.size == count for array, count in pairs)
        if is_text(values):
            are_numbers = values.size and all(each.isdecimal() for each in as_text(values).tolist())
            return ("class" if are_numbers else "name") if is_each else None
        is_whole = bool((values % 1 == 0).all())
        is_single = all(array.size == 1 for array, _ in pairs)
        if is_single and is_whole and (named == "count" or not (named or is_each)):
            fits = all(0 <= array.item() <= count for array, count in pairs)
            return "count" if fits or named else None
        if is_each and named in ("score", "class"):
            return named
        if is_each:
            return "class" if is_whole else "score" if _are_scores(values) else "extra"
        has_box_axis = all(a.ndim > 1 and count in a.shape[:-1] for a, count in pairs if count)
        return "extra" if has_box_axis and max(counts) > 1 else None

    def _oddness(self, layout: BoxLayout) -> float:
        """Say how far a layout turns boxes inside out, or puts them outside the picture."""
        corners = np.concatenate([each.corners for each in self.read(layout) or ()])
        if not len(corners):
            return 0.0
        inside_out = (corners[:, 2:] < corners[:, :2]).any(axis=1).mean()
        format = layout.box_field.removesuffix(SHARES)
        is_named = re.search(rf"(?<![a-z]){format}", layout.carrier.lower())
        # Other formats seldom look like corners in every box, so those need no more evidence.
        if (format == "xyxy" or is_named) and not inside_out:
            return -1.0 - bool(is_named)
        return float(inside_out) + fmean((np.abs(corners - 0.5) - 0.5).clip(0, 0.5).ravel())


def _named_field(name: str) -> str | None:
    own = name.lower().rpartition(".")[2]
    return next(
        (field for field in ("count", "score", "class") if re.search(_NAMES[field], own)), None
    )


def _kind(field: str) -> str:
    return "class" if field == "name" else field


def _are_scores(values: Array) -> bool:
    return bool((np.abs(values) <= 1).all())


def _readings(table: Array, elsewhere: set[str]) -> Iterator[str]:
    """Yield the readings of a matrix that explain the most columns, in each format."""
    options = [_fields(table, start, elsewhere) for start in range(min(table.shape[1] - 3, 4))]
    fewest = min(each.count("extra") for each in options)
    for fields in (each for each in options if each.count("extra") == fewest):
        start = fields.index("box")
        is_shares = len(table) and np.abs(table[:, start : start + 4]).max() <= _LARGEST_SHARE
        # One `extra` stands for a whole run of them.
        merged = [field for field, _ in groupby(fields)]
        for format in _GUESSED_FORMATS:
            box = format + SHARES if is_shares else format
            yield "+".join(box if each == "box" else each for each in merged)


def _fields(table: Array, start: int, elsewhere: set[str]) -> list[str]:
    """Name each column, if the box starts at that one."""
    width = table.shape[1]
    fields = dict.fromkeys((n for n in range(width) if not start <= n < start + 4), "extra")
    whole = [n for n in fields if (table[:, n] % 1 == 0).all()]
    if width >= 7 and start and not table[:, 0].any():
        fields[0] = "row"
    in_range = [n for n in fields if fields[n] == "extra" and _are_scores(table[:, n])]
    # A score may be exactly 1 each time, and cannot be 0.
    scores = [n for n in in_range if n not in whole] or [n for n in in_range if table[:, n].all()]
    if scores and "score" not in elsewhere:
        fields[scores[0]] = "score"
    classes = [n for n in whole if fields[n] == "extra"]
    if classes and "class" not in elsewhere:
        fields[classes[0]] = "class"
    return [field for _, field in sorted((fields | {start: "box"}).items())]
