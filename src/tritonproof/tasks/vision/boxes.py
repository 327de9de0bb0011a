"""Sets of labelled boxes: how they are read, and how far two of them agree."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.data.records import Record
from tritonproof.tasks.finishing.items import BOX_FIELDS
from tritonproof.tasks.finishing.json_answers import parse_items
from tritonproof.tasks.labels import Labels

# Two boxes of one class are the same object if they share this much of their joint area.
_LEAST_OVERLAP = 0.5


@dataclass(frozen=True)
class Boxes:
    """The objects in one picture: each one's class, and its corners as shares of the picture."""

    labels: tuple[str, ...]
    # Each is xmin, ymin, xmax and ymax.
    corners: tuple[tuple[float, ...], ...]
    # Whether the corners are in the picture's own pixels instead.
    in_pixels: bool = False

    def __str__(self) -> str:
        return ", ".join(sorted(self.labels)) or "nothing"

    @classmethod
    def from_json(cls, text: str) -> "Boxes":
        """Read a deployment's list of detections, whatever its keys."""
        found = []
        for item in parse_items(text) or ():
            fields = {each.field: each.value for each in item}
            unnamed = [each.value for each in item if each.field is None]
            corners = [fields.get(field) for field in BOX_FIELDS] if "xmin" in fields else unnamed
            if len(corners) == 4 and not any(isinstance(each, str | None) for each in corners):
                found.append((str(fields.get("label")), tuple(map(float, corners))))  # type: ignore[arg-type]
        return cls(tuple(label for label, _ in found), tuple(box for _, box in found), True)

    @classmethod
    def from_record(cls, record: Record, labels: Labels) -> "Boxes | None":
        """Read `objects`, which has a list of COCO boxes and a list of their classes."""
        objects: Any = record.value("objects")
        if objects is None:
            return None
        try:
            classes = objects["category" if "category" in objects else "categories"]
            boxes = np.array(objects["bbox"], float).reshape(len(classes), 4)
        except (KeyError, TypeError, ValueError):
            raise record.mistake(
                """'objects' must be like {"bbox": [[x, y, width, height]], "category": ["cat"]}."""
            ) from None
        boxes[:, 2:] += boxes[:, :2]
        numbers = (labels.number(each, record, "objects") for each in classes)
        names = tuple("" if number is None else labels.names[number] for number in numbers)
        return cls(names, tuple(map(tuple, boxes.tolist())), True)

    def in_shares(self, size: tuple[int, int]) -> "Boxes":
        """Return the same boxes as shares of a picture of that width and height."""
        if not self.in_pixels:
            return self
        shares = np.reshape(self.corners, (-1, 4)) / np.tile(size, 2)
        return Boxes(self.labels, tuple(map(tuple, shares.tolist())))

    def f1(self, other: "Boxes") -> float:
        """Pair the objects of two sets, in any order, and return the share that found a partner."""
        from scipy.optimize import linear_sum_assignment

        total = len(self.labels) + len(other.labels)
        if not (self.labels and other.labels):
            return float(not total)
        one, two = np.array(self.corners)[:, None], np.array(other.corners)[None]
        inner = np.minimum(one[..., 2:], two[..., 2:]) - np.maximum(one[..., :2], two[..., :2])
        shared = inner.clip(0).prod(axis=2)
        areas = sum((each[..., 2:] - each[..., :2]).prod(axis=2) for each in (one, two))
        same_class = np.array(self.labels)[:, None] == np.array(other.labels)
        fits = same_class & (shared >= _LEAST_OVERLAP * (areas - shared))
        return 2 * float(fits[linear_sum_assignment(fits, maximize=True)].sum()) / total
