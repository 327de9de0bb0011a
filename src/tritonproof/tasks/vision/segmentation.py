"""Give each pixel of a picture a class."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from tritonproof.core.binding import BATCH, Port
from tritonproof.data.records import Record
from tritonproof.errors import InputError, first_line
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.spec import Spec
from tritonproof.tasks.finishing.readings import sigmoid, softmax
from tritonproof.tasks.labels import Labels
from tritonproof.tasks.media import file_in
from tritonproof.tasks.media_example import Media
from tritonproof.tasks.vision.image_task import ImageTask
from tritonproof.tensors import Array, Arrays, alternatives_of

MASK = "mask"
_MASK_COLUMNS = (MASK, "annotation", "label")
_BY_QUERY = ("ForUniversalSegmentation", "ForInstanceSegmentation")
_QUERY_CLASSES = "class_queries_logits"
_QUERY_MASKS = "masks_queries_logits"
_MAP = ("map height", "map width")
# Data sets mark the pixels that do not count with this.
_UNLABELLED = 255


@dataclass(frozen=True)
class ClassMap:
    """The class at each position of the network's map, and the names of the largest three."""

    classes: Array
    text: str

    def __str__(self) -> str:
        return self.text


class Segmentation(ImageTask):
    """This is the task of a model that scores each pixel, or that gives a mask for each query."""

    name = "image-segmentation"
    architecture_suffixes = ("ForSemanticSegmentation", *_BY_QUERY)
    quality_metric = "mean_iou"
    finished_output = Port(MASK, "integer", axes=(BATCH, *_MAP), reading="mask|seg|class|label")

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        by_query = any(name.endswith(_BY_QUERY) for name in checkpoint.architectures)
        self.auto_class = f"AutoModelFor{'Universal' if by_query else 'Semantic'}Segmentation"
        super().__init__(checkpoint, spec)
        self._require_no_options()
        self.columns = (*self.columns, *_MASK_COLUMNS)
        self.labels = Labels.of(checkpoint.config)
        self.outputs = (Port("logits", "float", axes=(BATCH, "classes", *_MAP)),)
        if by_query:
            self.outputs = (
                Port(_QUERY_CLASSES, "float", axes=(BATCH, "queries", "classes")),
                Port(_QUERY_MASKS, "float", axes=(BATCH, "queries", *_MAP)),
            )

    def predict(self, outputs: Arrays) -> ClassMap:
        classes = outputs[MASK] if MASK in outputs else _scores(outputs).argmax(axis=0)
        names = self.labels.names
        classes = classes.clip(0, len(names) - 1).astype(np.min_scalar_type(len(names)))
        counts = np.bincount(classes.ravel())
        largest = [number for number in np.argsort(-counts, kind="stable")[:3] if counts[number]]
        return ClassMap(classes, ", ".join(names[number] for number in largest))

    def finish(self, item: Any, outputs: Arrays, tie: float) -> Arrays:
        scores = _scores(outputs)
        if _QUERY_MASKS in outputs:
            # These are products of probabilities, which an error in a logit scales.
            scores = np.log(scores.clip(1e-30))
        near = scores >= scores.max(axis=0) - tie
        rivals = np.full(scores.shape[1:], "null" if np.isinf(tie) else "[]", object)
        if np.isfinite(tie):
            for y, x in np.argwhere(near.sum(axis=0) > 1):
                rivals[y, x] = str(np.flatnonzero(near[:, y, x]).tolist())
        return {MASK: scores.argmax(axis=0), alternatives_of(MASK): rivals.astype(str)}

    def score(self, example: Media, prediction: ClassMap) -> dict[str, float]:
        right = self._true_classes(example)
        given = np.asarray(
            Image.fromarray(prediction.classes.astype(np.int32)).resize(
                right.shape[::-1], Image.Resampling.NEAREST
            )
        )
        counted = right != _UNLABELLED
        return {
            "mean_iou": _mean_iou(right[counted], given[counted]),
            "pixel_accuracy": float((right == given)[counted].sum() / max(counted.sum(), 1)),
        }

    def agreement(
        self, examples: Sequence[Media], ours: Sequence[ClassMap], theirs: Sequence[ClassMap]
    ) -> dict[str, list[float]]:
        pairs = [(a.classes, b.classes) for a, b in zip(ours, theirs, strict=True)]
        return {
            "pixel_agreement": [a.shape == b.shape and float(np.mean(a == b)) for a, b in pairs]
        }

    def _label(self, record: Record) -> str | bytes | None:
        is_given = record.value(*_MASK_COLUMNS) is not None
        return file_in(record, _MASK_COLUMNS, self._spec) if is_given else None

    def _true_classes(self, example: Media) -> Array:
        source = example.label
        try:
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
                classes = np.atleast_3d(np.asarray(file)).astype(np.int64)
            if np.ptp(classes[..., :3], axis=2).any():
                raise ValueError("it holds colours")
        except Exception as error:  # Each decoder has errors of its own.
            raise InputError(
                f"{example.where}: cannot read the mask: {first_line(error)}. Save it as a grey or "
                "palette PNG whose values are the numbers of the classes."
            ) from error
        if getattr(self.processor.own, "do_reduce_labels", False):
            # In such data, 0 is the background, which the model has no class for.
            classes = np.where(classes % _UNLABELLED == 0, _UNLABELLED, classes - 1)
        return classes[..., 0]


def _scores(outputs: Arrays) -> Array:
    """Return a score for each class at each position."""
    if _QUERY_MASKS not in outputs:
        return outputs["logits"]
    shares = softmax(outputs[_QUERY_CLASSES].astype(np.float32))[:, :-1]
    return np.tensordot(shares, sigmoid(outputs[_QUERY_MASKS].astype(np.float32)), (0, 0))


def _mean_iou(right: Array, given: Array) -> float:
    masks = ((right == number, given == number) for number in np.union1d(right, given))
    return float(np.mean([(a & b).sum() / (a | b).sum() for a, b in masks] or [1.0]))
