"""Find objects in pictures. The detections are a set, so their order is no fault."""

import json
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from tritonproof.core.binding import BATCH, Port
from tritonproof.data.records import Record
from tritonproof.errors import InputError
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.spec import Spec
from tritonproof.spec.section import Section
from tritonproof.tasks.finishing.items import BOX_FIELDS, expected_items
from tritonproof.tasks.finishing.readings import softmax
from tritonproof.tasks.labels import Labels
from tritonproof.tasks.media import Media
from tritonproof.tasks.vision.boxes import Boxes
from tritonproof.tasks.vision.image_task import ImageTask
from tritonproof.tasks.vision.images import picture_of
from tritonproof.tensors import Arrays, alternatives_of, as_text

DETECTIONS = "detections"


class DetectionOptions(Section):
    """The `task_options` of object detection."""

    # An object counts if its score is above this.
    threshold: Annotated[float, Field(ge=0, lt=1)] = 0.5


class ObjectDetection(ImageTask):
    """This is the task of a detector, such as DETR, that gives a class and a box for each query."""

    name = "object-detection"
    auto_class = "AutoModelForObjectDetection"
    architecture_suffixes = ("ForObjectDetection",)
    quality_metric = "f1"
    finished_output = Port(DETECTIONS, "text", axes=(BATCH,), reading="detect|object|box|result")
    unordered_outputs = ("logits", "pred_boxes")

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        if not hasattr(self.processor.own, "post_process_object_detection"):
            raise InputError(
                f"{checkpoint.label} has no image processor that turns its outputs into boxes. "
                "Save the processor beside the model."
            )
        self.columns = (*self.columns, "objects")
        self.threshold = self._options(DetectionOptions).threshold
        self.labels = Labels.of(checkpoint.config)
        self.outputs = (
            Port("logits", "float", axes=(BATCH, "queries", "classes")),
            Port("pred_boxes", "float", axes=(BATCH, "queries", 4)),
        )

    def predict(self, outputs: Arrays) -> Boxes:
        if DETECTIONS in outputs:
            return Boxes.from_json(as_text(np.asarray(outputs[DETECTIONS])).item())
        found = self._found(outputs, (1, 1), self.threshold)
        return Boxes(
            tuple(self.labels.names[number] for number, _, _ in found),
            tuple(tuple(box) for _, _, box in found),
        )

    def finish(self, item: Any, outputs: Arrays, tie: float) -> Arrays:
        # A logit that is off by `tie` moves a score, or a corner, by a quarter of that.
        slack = min(tie / 4, 1)
        pixels = 1 + slack * max(item.size)
        rights: list[Any] = []
        shown = []
        for number, score, box in self._found(outputs, item.size, self.threshold - slack):
            label = self.labels.names[number]
            right = {"label": [label, number], "score": [score - slack, score + slack]}
            right["label"] += self._rivals(outputs, number, score, slack)
            right |= {f: [v - pixels, v + pixels] for f, v in zip(BOX_FIELDS, box, strict=True)}
            rights.append(right)
            if score > self.threshold:
                shown.append({"label": label, "score": score, "box": box})
        # A processor that keeps only its best scores may keep another one in the last place.
        last = min((right["score"][1] for right in rights), default=0)
        is_cut = self.top_k == len(rights)
        bar = last if is_cut else self.threshold
        sure = [right for right in rights if right["score"][0] > bar]
        doubtful = [right for right in rights if right["score"][0] <= bar]
        spare = len(doubtful) if is_cut else 0
        answers = "null" if np.isinf(tie) else expected_items(sure, doubtful, spare)
        return {
            DETECTIONS: np.array(json.dumps(shown)),
            alternatives_of(DETECTIONS): np.array(answers),
        }

    def score(self, example: Media, prediction: Boxes) -> dict[str, float]:
        size = picture_of(example).size
        return {"f1": example.label.in_shares(size).f1(prediction.in_shares(size))}

    def gaps_in(self, predictions: Sequence[Boxes]) -> Sequence[str]:
        is_empty = not any(each.labels for each in predictions)
        return ["pictures with an object in them, since the data has none"] if is_empty else []

    def agreement(
        self, examples: Sequence[Media], ours: Sequence[Boxes], theirs: Sequence[Boxes]
    ) -> dict[str, list[float]]:
        return {"box_agreement": [a.f1(b) for a, b in zip(ours, theirs, strict=True)]}

    def _label(self, record: Record) -> Boxes | None:
        return Boxes.from_record(record, self.labels)

    @cached_property
    def top_k(self) -> int | None:
        """How many scores the processor keeps, or None if each query has one class."""
        queries = getattr(self.checkpoint.config, "num_queries", 100)
        classes = len(self.labels.names)
        even = {"logits": np.full((queries, classes + 1), 9.0), "pred_boxes": np.ones((queries, 4))}
        return len(self._found(even, (1, 1), 0.9)) or None

    def _rivals(self, outputs: Arrays, number: int, score: float, slack: float) -> list[str]:
        """Return the classes that come as near as `slack` to a query's best one."""
        if self.top_k:
            return []
        shares = softmax(outputs["logits"].astype(float))[:, :-1]
        query = shares[np.abs(shares[:, number] - score).argmin()]
        return [self.labels.names[n] for n in np.flatnonzero(query >= score * (1 - 4 * slack))]

    def _found(self, outputs: Arrays, size: tuple[int, int], threshold: float) -> list[Any]:
        """Return each object's class, score and corners, as the model's own processor does."""
        import torch

        batch = {port.name: torch.tensor(outputs[port.name]).float()[None] for port in self.outputs}
        [found] = self.processor.own.post_process_object_detection(
            SimpleNamespace(**batch), threshold=threshold, target_sizes=[size[::-1]]
        )
        columns = (found[key].tolist() for key in ("labels", "scores", "boxes"))
        return list(zip(*columns, strict=True))
