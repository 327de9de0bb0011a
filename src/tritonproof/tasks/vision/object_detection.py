"""Find objects in pictures. The detections are a set, so their order is no fault."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from tritonproof.core.binding import BATCH, Binding, Port, bind_inputs
from tritonproof.core.results import Unaccounted
from tritonproof.data.records import Record
from tritonproof.errors import InputError
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.preprocessor_files import PreprocessorFiles
from tritonproof.spec import Spec
from tritonproof.spec.section import Section
from tritonproof.tasks.codec import Codec
from tritonproof.tasks.detection.annotations import Annotation
from tritonproof.tasks.detection.base import DetectionTask
from tritonproof.tasks.detection.boxes import ONLY_CLASS, Boxes, as_outputs
from tritonproof.tasks.detection.codec import BoxCodec, with_boxes
from tritonproof.tasks.detection.layouts import BoxLayout
from tritonproof.tasks.finishing.items import BOX_FIELDS, expected_items
from tritonproof.tasks.finishing.json_answers import parse_items, score_of
from tritonproof.tasks.finishing.readings import softmax
from tritonproof.tasks.labels import Labels
from tritonproof.tasks.media_codec import Finish
from tritonproof.tasks.vision.image_task import ImageTask
from tritonproof.tasks.vision.picture_requests import IMAGE
from tritonproof.tensors import Arrays, Signature, alternatives_of, as_text

DETECTIONS = "detections"


class DetectionOptions(Section):
    """The `task_options` of object detection."""

    # An object counts if its score is above this.
    threshold: Annotated[float, Field(ge=0, lt=1)] = 0.5


class ObjectDetection(DetectionTask, ImageTask):
    """This is the task of a detector, such as DETR, that gives a class and a box for each query."""

    name = "object-detection"
    auto_class = "AutoModelForObjectDetection"
    architecture_suffixes = ("ForObjectDetection",)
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
        self._readings = spec.readings
        self._mistake = spec.mistake
        self.threshold = self._options(DetectionOptions).threshold
        self.labels = Labels.of(checkpoint.config)
        self.outputs = (
            Port("logits", "float", axes=(BATCH, "queries", "classes")),
            Port("pred_boxes", "float", axes=(BATCH, "queries", 4)),
        )

    def gives_box_tensors(self, offered: Signature) -> bool:
        if self.input_ports(offered, self._spec.name_map)[0].name != IMAGE:
            return False
        numeric = [info for info in offered.outputs if info.datatype != "BYTES"]
        widths = {info.shape[-1] for info in numeric if len(info.shape) > 1}
        names = {*self._spec.name_map, *self._spec.name_map.values(), *(i.name for i in numeric)}
        class_counts = {len(self.labels.names), len(self.labels.names) + 1}
        is_own = "logits" in names or (len(numeric) == 2 and widths & class_counts and 4 in widths)
        has_layout = bool(widths & {4, 5, 6, 7}) and not is_own
        return not isinstance(self.checkpoint, PreprocessorFiles) and (
            has_layout or bool(self.pinned_layout())
        )

    def request_codec(self, offered: Signature, examples: Sequence[Any]) -> tuple[Binding, Codec]:
        name_map = self._spec.name_map
        binding = bind_inputs(self.input_ports(offered, name_map), offered, name_map)
        return binding, self.codec(binding, examples)

    def bind(
        self, offered: Signature, name_map: Mapping[str, str], examples: Sequence[Any]
    ) -> Binding:
        if not offered.box_readings:
            return super().bind(offered, name_map, examples)
        layout = BoxLayout(offered.box_readings)
        binding = with_boxes(self.request_codec(offered, examples)[0], layout, has_extra=False)
        unknown = Unaccounted("box-extra", "the reference gives none for its boxes")
        return replace(binding, unaccounted=(unknown,) if layout.holder_of("extra") else ())

    def whole_codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        codec = super().whole_codec(binding, examples)
        if not binding.signature.box_readings:
            return codec
        layout = BoxLayout(binding.signature.box_readings)
        if layout.holder_of("class"):
            self.class_names = {str(n): name for n, name in enumerate(self.labels.names)}
        return BoxCodec(codec, binding, layout)

    def model_ports(self, binding: Binding) -> tuple[Sequence[Port], Sequence[Port]]:
        return (self.inputs, self.outputs) if binding.derived else super().model_ports(binding)

    def predict(self, outputs: Arrays) -> Boxes:
        if DETECTIONS in outputs:
            return _in_json(as_text(np.asarray(outputs[DETECTIONS])).item())
        # COCO's metrics count the candidates under the threshold too.
        found = self._found(outputs, (1, 1), 0)
        numbers, scores, corners = zip(*found, strict=True) if found else ((), (), ())
        names = [self.labels.names[number] for number in numbers]
        return Boxes.of(names, corners, scores, threshold=self.threshold)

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

    def _label(self, record: Record) -> Annotation | None:
        return Annotation.in_record(record, self.labels)

    def _finisher(self, binding: Binding) -> Finish:
        if not binding.signature.box_readings:
            return super()._finisher(binding)
        layout = BoxLayout(binding.signature.box_readings)

        def finish(picture: Any, outputs: Arrays) -> Arrays:
            found = self._found(
                outputs, picture.size if layout.in_pixels else (1, 1), self.threshold
            )
            numbers, scores, corners = zip(*found, strict=True) if found else ((), (), ())
            classes: Sequence[Any] = (
                numbers if layout.holder_of("class") else [ONLY_CLASS] * len(found)
            )
            if layout.holder_of("name"):
                classes = [self.labels.names[number] for number in numbers]
            made = as_outputs([Boxes.of(classes, corners, scores)])
            return {name: array[0] for name, array in made.items() if name in binding.outputs}

        return finish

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


def _in_json(text: str) -> Boxes:
    """Read a deployment's list of detections, whatever its keys."""
    classes, boxes, scores = [], [], []
    for item in parse_items(text) or ():
        fields = {each.field: each.value for each in item}
        unnamed = [each.value for each in item if each.field is None]
        corners = [fields.get(field) for field in BOX_FIELDS] if "xmin" in fields else unnamed
        if len(corners) == 4 and not any(isinstance(each, str | None) for each in corners):
            classes.append(fields.get("label"))
            boxes.append(corners)
            scores.append(score_of(item, 1))
    return Boxes.of(classes, boxes, scores, in_pixels=True)
