"""Where a detector's outputs hold each box's corners, score and class."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tritonproof.tasks.detection.boxes import ONLY_CLASS, UNREADABLE, Boxes, as_outputs
from tritonproof.tasks.detection.json_boxes import unpacked
from tritonproof.tensors import Array, Arrays, as_text, is_text

FORMATS = ("xyxy", "cxcywh", "xywh", "yxyx")
SHARES = "-shares"
BOX_FIELDS = (*FORMATS, *(each + SHARES for each in FORMATS))
# A `class` is a number and a `name` is text. `row` is the picture's place in its batch.
OTHER_FIELDS = ("score", "class", "name", "count", "row", "extra")


def corners_from(format: str, values: Array) -> Array:
    """Return xmin, ymin, xmax and ymax for boxes in that format."""
    first, second = values[:, :2], values[:, 2:]
    if format == "cxcywh":
        return np.hstack([first - second / 2, first + second / 2])
    if format == "xywh":
        return np.hstack([first, first + second])
    return values[:, [1, 0, 3, 2]] if format == "yxyx" else values


@dataclass(frozen=True)
class BoxLayout:
    """Pairs of an output and its reading, which joins the fields of its last axis with `+`."""

    readings: tuple[tuple[str, str], ...]

    @classmethod
    def parse(cls, readings: Mapping[str, str]) -> "BoxLayout":
        """Return the layout that a user has written, or raise ValueError."""
        layout = cls(tuple(readings.items()))
        fields = [field for own in layout.fields.values() for field in own]
        for field in fields:
            if field not in (*BOX_FIELDS, *OTHER_FIELDS):
                known = ", ".join((*FORMATS, *OTHER_FIELDS))
                raise ValueError(f"'{field}' is none of {known}. Join several with '+'")
        if sum(field in BOX_FIELDS for field in fields) != 1:
            raise ValueError("exactly one output must hold the boxes, such as with xyxy")
        return layout

    @cached_property
    def fields(self) -> dict[str, list[str]]:
        """Each output's fields."""
        return {name: reading.split("+") for name, reading in self.readings}

    @cached_property
    def carrier(self) -> str:
        """The output that holds the four numbers of each box."""
        return next(name for name, own in self.fields.items() if set(own) & set(BOX_FIELDS))

    @property
    def box_field(self) -> str:
        """The format of those numbers, with their unit."""
        return next(field for field in self.fields[self.carrier] if field in BOX_FIELDS)

    @property
    def in_pixels(self) -> bool:
        return not self.box_field.endswith(SHARES)

    @property
    def phrase(self) -> str:
        return ", ".join(f"'{name}' as {reading}" for name, reading in self.readings)

    def holder_of(self, *fields: str) -> str | None:
        """Return the output that holds one of these fields, if any does."""
        return next((name for name, own in self.fields.items() if set(own) & set(fields)), None)

    def read_rows(self, outputs: Arrays, rows: int | None) -> Arrays:
        """Return the boxes of a response as outputs. With no `rows`, it is all one picture's."""
        names = {name for name in outputs if any(is_within(each, name) for each in self.fields)}
        try:
            if rows is None:
                return as_outputs([self.read({name: outputs[name] for name in names})])
            for name in (name for name in names if outputs[name].shape[:1] != (rows,)):
                raise ValueError(f"'{name}' has the shape {list(outputs[name].shape)}")
            parts = ({name: outputs[name][row, ...] for name in names} for row in range(rows))
            return as_outputs(list(map(self.read, parts)))
        except ValueError as error:
            return {UNREADABLE: np.full(rows or 1, str(error))}

    def read(self, outputs: Arrays) -> Boxes:
        """Return one picture's boxes, without padding and the best first. Raises ValueError."""
        columns = self._columns(unpacked(outputs), was_given=bool(outputs))
        values = columns[self.box_field].astype(float)
        scores = columns["score"].astype(float).ravel() if "score" in columns else None
        classes = _classes(columns, len(values))
        if "count" in columns:
            real = _counted(columns["count"], len(values))
        else:
            is_blank = np.isin(values, (0, -1)).all(axis=1)
            if scores is not None:
                # Any other score below 0 is a logit, or a margin.
                is_blank = np.isin(scores, (0, -1, -np.inf)) | (is_blank & (scores < 0))
            real = ~is_blank & (classes != "-1")
        places = np.flatnonzero(real)
        if scores is not None:
            places = places[np.argsort(-scores[places], kind="stable")]
        corners = corners_from(self.box_field.removesuffix(SHARES), values)
        extra = columns["extra"].astype(float) if "extra" in columns else None
        return Boxes(tuple(classes.tolist()), corners, scores, extra, self.in_pixels).taken(places)

    def _columns(self, outputs: Arrays, was_given: bool) -> Arrays:
        """Return each field as [box, value]."""
        carried = outputs.get(self.carrier, np.zeros(0))
        if self.carrier not in outputs and (not was_given or not _is_empty(outputs)):
            raise ValueError(f"'{self.carrier}' is missing from the response")
        own = self.fields[self.carrier]
        width = carried.shape[-1] if "extra" in own and carried.ndim else _width(own)
        if carried.size and (carried.shape[-1:] != (width,) or is_text(carried)):
            raise ValueError(
                f"'{self.carrier}' has the shape {list(carried.shape)}, for {'+'.join(own)}"
            )
        count = carried.size // max(width, 1)
        columns: Arrays = {}
        for name, fields in self.fields.items():
            if name not in outputs and count:
                raise ValueError(f"'{name}' is missing from the response")
            array = outputs.get(name, np.zeros(0))
            if fields == ["count"]:
                columns["count"] = array.ravel() if array.size else np.zeros(1)
                continue
            for field, part in _split(name, array, fields, count).items():
                columns[field] = (
                    np.hstack([columns[field], part])
                    if field == "extra" and field in columns
                    else part
                )
        return columns


def is_within(key: str, output: str) -> bool:
    """Say whether a layout's key is that output, or a field of its JSON."""
    return key == output or key.startswith(f"{output}.")


def _is_empty(outputs: Arrays) -> bool:
    """An empty list has none of the keys that its items would."""
    return any(not array.size for array in outputs.values())


def _width(fields: list[str]) -> int:
    return sum(4 if field in BOX_FIELDS else 1 for field in fields)


def _split(name: str, array: Array, fields: list[str], count: int) -> Arrays:
    least = _width(fields)
    width = array.size // count if count else least
    if array.size != count * width or (width != least and ("extra" not in fields or width < least)):
        raise ValueError(f"'{name}' has the shape {list(array.shape)}, beside {count} boxes")
    table = array.reshape(count, width)
    parts = {}
    start = 0
    for field in fields:
        end = start + _width([field]) + (width - least if field == "extra" else 0)
        parts[field] = table[:, start:end]
        start = end
    return parts


def _classes(columns: Arrays, count: int) -> Array:
    given = columns.get("name", columns.get("class"))
    if given is None:
        return np.full(count, ONLY_CLASS)
    if is_text(given):
        return np.array([each or "-1" for each in as_text(given).ravel().tolist()], str)
    return np.array([f"{each:.12g}" for each in (given.ravel() + 0).tolist()], str)


def _counted(counts: Array, places: int) -> Array:
    """Mark the places that a count says are used. Several counts share them evenly."""
    each = places // len(counts)
    if is_text(counts) or places % len(counts) or not ((counts >= 0) & (counts <= each)).all():
        raise ValueError(f"its count is {counts[0]}, and it has places for {each} boxes")
    return (np.arange(each) < counts[:, None]).ravel()
