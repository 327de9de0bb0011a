"""COCO's mean average precision, from its own tool, and the same with a weight for each picture."""

import io
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.tasks.detection.annotations import size_for
from tritonproof.tasks.detection.boxes import Boxes
from tritonproof.tasks.media_example import Media
from tritonproof.tensors import Array

# The tool holds a dict for each box, so it is given this many pictures at a time.
_PICTURES_AT_ONCE = 64
_MOST_BOXES = 100
_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class _ClassMatches:
    """One class's detections in all the pictures, from the best score down."""

    scores: Array
    pictures: Array
    # These are [overlap threshold, detection].
    are_right: Array
    are_ignored: Array
    # The picture of each object that there is to find.
    objects: Array

    def average_precision(self, weights: Array) -> float:
        """Return the mean over the thresholds, where each picture counts by its weight."""
        counted = weights[self.pictures] * ~self.are_ignored
        right = np.cumsum(counted * self.are_right, axis=1)
        precision = right / (np.cumsum(counted, axis=1) + np.spacing(1))
        best_later = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        recall = right / weights[self.objects].sum()
        rows = zip(np.pad(best_later, ((0, 0), (0, 1))), recall, strict=True)
        return float(np.mean([own[np.searchsorted(reached, _RECALLS)] for own, reached in rows]))


class CocoEvaluation:
    """Matches one side's boxes to the labels of some examples."""

    def __init__(self, examples: Sequence[Media], found: Sequence[Boxes | None]) -> None:
        self._names = sorted(
            {name for each in examples for name in each.label.boxes.classes} - {""}
        )
        order = list(range(len(examples)))
        # The tool breaks a tie between scores by the pictures' ids.
        if all(each.id.isdecimal() for each in examples):
            order.sort(key=lambda number: int(examples[number].id))
        parts: dict[int, list[tuple[Array, ...]]] = defaultdict(list)
        for start in range(0, len(order) if self._names else 0, _PICTURES_AT_ONCE):
            numbers = order[start : start + _PICTURES_AT_ONCE]
            by_class = defaultdict(list)
            for entry in self._evaluated([(examples[n], found[n]) for n in numbers]):
                by_class[entry["category_id"]].append(_compact(entry, numbers[entry["image_id"]]))
            for category, entries in by_class.items():
                parts[category].append(_joined(entries))
        matches = (_sorted(_joined(each)) for each in parts.values())
        self._classes = [each for each in matches if each.objects.size]

    def metrics(self) -> dict[str, float]:
        """Return mAP over the overlaps from 0.5 to 0.95, and at 0.5 and 0.75."""
        if not self._classes:
            return {}
        tool = _tool([], [], 1, len(self._classes))
        tool.params.maxDets = [max(len(each.scores) for each in self._classes) + 1]
        tool._paramsEval = tool.params
        # All the pictures stand as one, since each has been cut to its best boxes already.
        tool.evalImgs = [
            {
                "dtScores": each.scores,
                "dtMatches": each.are_right,
                "dtIgnore": each.are_ignored,
                "gtIgnore": np.zeros(len(each.objects)),
            }
            for each in self._classes
        ]
        with redirect_stdout(io.StringIO()):
            tool.accumulate()
        precision = tool.eval["precision"]
        means = {
            "map": precision.mean(),
            "map50": precision[0].mean(),
            "map75": precision[5].mean(),
        }
        return {name: float(value) for name, value in means.items()}

    def weighted(self, weights: Array) -> float:
        """Return mAP where each example counts by its weight."""
        precisions = [each.average_precision(weights) for each in self._classes]
        return float(np.mean(precisions)) if precisions else 0.0

    def _evaluated(self, pictures: Sequence[tuple[Media, Boxes | None]]) -> list[dict[str, Any]]:
        truths, detections = [], []
        for number, (example, found) in enumerate(pictures):
            size = size_for(example)
            labelled = example.label.boxes.scaled(size, in_pixels=True)
            truths += self._items(labelled, number, "iscrowd", example.label.are_crowds)
            if found:
                detections += self._items(
                    found.scaled(size, True), number, "score", found.any_scores
                )
        tool = _tool(truths, detections, len(pictures), len(self._names))
        with redirect_stdout(io.StringIO()):
            tool.evaluate()
        return [entry for entry in tool.evalImgs if entry]

    def _items(self, boxes: Boxes, picture: int, key: str, values: Array) -> list[dict[str, Any]]:
        numbers = {name: number for number, name in enumerate(self._names)}
        sides = boxes.corners[:, 2:] - boxes.corners[:, :2]
        rows = np.hstack([boxes.corners[:, :2], sides]).tolist()
        return [
            {
                "image_id": picture,
                "category_id": numbers[name],
                "bbox": box,
                "area": abs(box[2] * box[3]),
                key: value,
            }
            for name, box, value in zip(boxes.classes, rows, values.tolist(), strict=True)
            if name in numbers
        ]


def _tool(truths: list[Any], detections: list[Any], pictures: int, classes: int) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    sides = []
    for items in (truths, detections):
        side = COCO()
        side.dataset = {
            "images": [{"id": number} for number in range(pictures)],
            "categories": [{"id": number} for number in range(classes)],
            # To the tool, the id 0 means that nothing was matched.
            "annotations": [item | {"id": number} for number, item in enumerate(items, 1)],
        }
        with redirect_stdout(io.StringIO()):
            side.createIndex()
        sides.append(side)
    tool = COCOeval(*sides, "bbox")
    tool.params.areaRng = tool.params.areaRng[:1]
    tool.params.maxDets = [_MOST_BOXES]
    return tool


def _compact(entry: dict[str, Any], picture: int) -> tuple[Array, ...]:
    scores = np.array(entry["dtScores"], float)
    objects = np.count_nonzero(np.asarray(entry["gtIgnore"]) == 0)
    are_right, are_ignored = entry["dtMatches"] > 0, np.asarray(entry["dtIgnore"], bool)
    return scores, np.full(len(scores), picture), are_right, are_ignored, np.full(objects, picture)


def _joined(parts: Sequence[tuple[Array, ...]]) -> tuple[Array, ...]:
    return tuple(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))


def _sorted(arrays: tuple[Array, ...]) -> _ClassMatches:
    *by_detection, objects = arrays
    order = np.argsort(-by_detection[0], kind="stable")
    scores, pictures, are_right, are_ignored = (each[..., order] for each in by_detection)
    return _ClassMatches(scores, pictures, are_right, are_ignored, objects)
