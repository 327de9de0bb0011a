"""The objects that a data set says are in a picture, and which class each number stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tritonproof.data.records import Record
from tritonproof.tasks.detection.boxes import LEAST_OVERLAP, ONLY_CLASS, Boxes, Size
from tritonproof.tasks.labels import Labels
from tritonproof.tasks.media_example import Media
from tritonproof.tasks.vision.picture_files import size_of
from tritonproof.tensors import Array


@dataclass(frozen=True, eq=False)
class Annotation:
    """One picture's labelled boxes."""

    boxes: Boxes
    # A crowd is one region of many objects. A detection inside it is neither right nor wrong.
    are_crowds: Array
    # The size that pixels refer to, if the data gives it.
    size: Size | None
    # All the data's classes in order, and COCO's id for each.
    names: Sequence[str] = ()
    ids: Sequence[int] = ()

    @classmethod
    def in_record(cls, record: Record, labels: Labels | None = None) -> "Annotation | None":
        """Read `objects`. With `labels`, each class takes the model's name for it."""
        objects: Any = record.value("objects")
        if objects is None:
            return None
        try:
            given = objects["category" if "category" in objects else "categories"]
            boxes = np.array(objects["bbox"], float).reshape(len(given), 4)
            crowds = np.array(objects.get("iscrowd", [0] * len(given)), int).reshape(len(given))
            sides = [int(float(record.fields.get(side) or 0)) for side in ("width", "height")]
        except (KeyError, TypeError, ValueError):
            raise record.mistake(
                """'objects' must be like {"bbox": [[x, y, width, height]], "category": ["cat"]}."""
            ) from None
        if not (np.isfinite(boxes).all() and (boxes[:, 2:] >= 0).all()):
            raise record.mistake("a box has a width or height below 0, or no number. Mend it.")
        boxes[:, 2:] += boxes[:, :2]
        names = record.class_names.get("objects", [])
        classes = [_name(each, names, record, labels) for each in given]
        in_pixels = not record.fields.get("in_shares")
        size = (sides[0], sides[1]) if min(sides) > 0 else None
        ids = record.fields.get("category_ids", ())
        return cls(Boxes.of(classes, boxes, in_pixels=in_pixels), crowds != 0, size, names, ids)


def _name(given: Any, names: Sequence[str], record: Record, labels: Labels | None) -> str:
    if labels:
        # A name in COCO's file is a name, even if it is made of digits.
        plain = replace(record, class_names={}) if isinstance(given, str) else record
        number = labels.number(given, plain, "objects")
        return "" if number is None else labels.names[number]
    return names[given] if isinstance(given, int) and 0 <= given < len(names) else str(given)


def size_for(example: Media) -> Size:
    """Return the size of a labelled example's picture, as its annotation means it."""
    assert not isinstance(example.source, int)
    return example.label.size or size_of(example.source, example.where)


def objects_in(example: Media) -> Boxes:
    """Return an example's single objects, in shares of its picture."""
    label: Annotation = example.label
    return label.boxes.taken(np.flatnonzero(~label.are_crowds)).scaled(size_for(example), False)


def named(boxes: Boxes, names: Mapping[str, str]) -> Boxes:
    """Return the boxes with each class that is in `names` renamed."""
    return replace(boxes, classes=tuple(names.get(each, each) for each in boxes.classes))


def numbering(examples: Sequence[Media], found: Sequence[Boxes]) -> tuple[dict[str, str], str]:
    """Return the data's class for each of a detector's numbers, and that rule in words.

    Of the usual rules, it is the one under which the most boxes that it found are right.
    """
    pairs = [(e, boxes) for e, boxes in zip(examples, found, strict=True) if e.labelled]
    if not pairs or not pairs[0][0].label.names:
        return {}, ""
    label: Annotation = pairs[0][0].label
    count = len(label.names)
    rules = {
        "its place among the data's classes, from 0": range(count),
        "its id in the data": label.ids or range(count),
        "its place among the data's classes, from 1": range(1, count + 1),
    }
    maps = {
        words: dict(zip(map(str, own), label.names, strict=True)) for words, own in rules.items()
    }
    truths = [(objects_in(example), boxes) for example, boxes in pairs]

    def merit(words: str) -> tuple[int, int]:
        right = sum(
            ((a.overlaps(b) >= LEAST_OVERLAP) & a.same_class(named(b, maps[words]))).sum()
            for a, b in truths
        )
        return right, sum(each in maps[words] for _, boxes in truths for each in boxes.classes)

    best = max(maps, key=merit)
    only = {ONLY_CLASS: label.names[0]} if count == 1 else {}
    return maps[best] | only, best
