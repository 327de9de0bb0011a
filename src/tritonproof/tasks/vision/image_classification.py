"""Classify pictures, and score them by top-1 and top-5 accuracy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tritonproof.data.records import Record
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.runners.binding import BATCH, Binding, Port
from tritonproof.spec import Spec
from tritonproof.tasks.array_codec import ArrayCodec
from tritonproof.tasks.base import PretrainedTask, TensorTask
from tritonproof.tasks.codec import Codec, Random
from tritonproof.tasks.finishing.classes import ClassOutputs
from tritonproof.tasks.labels import Labels, Ranking
from tritonproof.tasks.text.text_task import LABEL
from tritonproof.tasks.vision.images import PIXELS, ImageSpace, made_up_picture, open_picture
from tritonproof.tasks.vision.raw_images import IMAGE, PictureCodec, picture_ports
from tritonproof.tensors import Array, Arrays, Signature

_IMAGE = ("image", "img", "path", "file", "file_name")
_USUAL_SIZE = 224


@dataclass(frozen=True)
class Picture:
    """This is one example: where its picture comes from, and its class if that is known."""

    id: str
    # A path, a file's bytes, or the seed of a made-up picture. It is opened when its turn comes.
    source: str | bytes | int
    where: str = ""
    label: int | None = None

    @property
    def labelled(self) -> bool:
        return self.label is not None

    @property
    def cluster(self) -> str:
        return self.id

    @property
    def summary(self) -> str:
        return self.id

    def content(self) -> bytes | None:
        """Return the bytes of its file, if it has one."""
        if isinstance(self.source, int):
            return None
        return self.source if isinstance(self.source, bytes) else Path(self.source).read_bytes()

    def open(self) -> Any:
        """Read or make up the picture, and return it as a PIL image."""
        if not isinstance(self.source, int):
            return open_picture(self.source, self.where)
        random = np.random.default_rng(self.source)
        picture = made_up_picture(random, *random.integers(40, 500, 2).tolist())
        return picture if self.source % 4 else picture.convert("L").convert("RGB")


class ImageClassification(PretrainedTask, TensorTask):
    """This is the task of an image classifier that is served on pixels, pictures or files."""

    name = "image-classification"
    auto_class = "AutoModelForImageClassification"
    architecture_suffixes = ("ForImageClassification",)
    quality_metric = "accuracy"
    columns = (*_IMAGE, *LABEL, "id")

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        if spec.task_options:
            raise spec.mistake("task_options", f"{self.name} has no options. Leave them out.")
        self._labels = Labels.of(checkpoint.config)
        self._processor = checkpoint.image_processor()
        if self._processor is None:
            checkpoint.warnings.append(
                "The model has no preprocessor_config.json, so images were only resized and scaled."
            )
        self._shape = self._prepared(made_up_picture(np.random.default_rng(0))).shape
        self.inputs = (Port(PIXELS, "float", axes=(BATCH, *self._shape)),)
        self.outputs = (Port("logits", "float", axes=(BATCH, len(self._labels.names))),)
        several = checkpoint.config.problem_type == "multi_label_classification"
        self.classes = ClassOutputs(
            self._labels.names, spec, several or len(self._labels.names) < 2
        )

    def export_example(self) -> Arrays:
        return {PIXELS: np.zeros((2, *self._shape), np.float32)}

    def read_examples(self, records: Iterable[Record]) -> Sequence[Picture]:
        rows = list(records)
        folders = {row.fields["folder"] for row in rows if "folder" in row.fields}
        by_folder = any(name.isdecimal() or self._labels.knows(name) for name in folders)
        if folders and not by_folder:
            self.checkpoint.warnings.append(
                "No folder names a class, so the images have no labels."
            )
        return [self._picture(row, number, by_folder) for number, row in enumerate(rows, 1)]

    def sample_examples(self) -> Sequence[Picture]:
        return [Picture(f"generated-{seed}", seed) for seed in range(1, 13)]

    def generated_examples(self, count: int, random: Random) -> Sequence[Picture]:
        seeds = random.integers(2**32, size=count).tolist()
        return [Picture(f"generated-{number}", seed) for number, seed in enumerate(seeds, 1)]

    def input_ports(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        return picture_ports(offered) or self.inputs

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        capacity = binding.capacity.within(self._spec.limits.max_batch_size)
        if IMAGE in binding.inputs:
            return PictureCodec(
                binding.input_ports[0],
                binding.inputs[IMAGE].shape,
                capacity,
                self._spec.limits,
                self._spec.resampling == "quality",
                self._prepared,
                self._ranking,
            )
        side = self._shape[-1]
        return ArrayCodec(
            capacity,
            lambda picture: {PIXELS: self._prepared(picture.open())},
            self._ranking,
            lambda random: ImageSpace(self._prepared, capacity, side, random),
            lambda _: side,
            "pixels",
        )

    def score(self, example: Picture, prediction: Ranking) -> dict[str, float]:
        return {
            "accuracy": float(example.label in prediction.chosen),
            "top5_accuracy": float(example.label in prediction.best),
        }

    def agreement(
        self, examples: Sequence[Picture], ours: Sequence[Ranking], theirs: Sequence[Ranking]
    ) -> dict[str, list[float]]:
        pairs = [(a.best, b.best) for a, b in zip(ours, theirs, strict=True)]
        return {
            "top1_agreement": [float(a[0] == b[0]) for a, b in pairs],
            "top5_agreement": [len({*a} & {*b}) / len(a) for a, b in pairs],
        }

    def _ranking(self, outputs: Arrays) -> Ranking:
        return self._labels.ranking(outputs["logits"])

    def _picture(self, record: Record, number: int, by_folder: bool) -> Picture:
        source = record.value(*_IMAGE)
        source = (source.get("bytes") or source.get("path")) if isinstance(source, dict) else source
        if not isinstance(source, bytes):
            path = source if isinstance(source, str) else record.text(*_IMAGE)
            source = str(Path(self._spec.data.source or "").parent / path)
            if not Path(source).is_file():
                raise record.mistake(f"the image {source} does not exist. Check the path.")
        column = record.find(*LABEL, *(["folder"] if by_folder else []))
        value = record.fields.get(column or "")
        label = None if value is None else self._labels.number(value, record, column or "")
        return Picture(record.identifier(number), source, record.where, label)

    def _prepared(self, picture: Any) -> Array:
        config = self.checkpoint.config
        picture = picture.convert("L") if getattr(config, "num_channels", 3) == 1 else picture
        if self._processor is not None:
            return np.asarray(self._processor(picture, return_tensors="np")[PIXELS][0], np.float32)
        size = getattr(config, "image_size", _USUAL_SIZE)
        pixels = np.atleast_3d(np.asarray(picture.resize((size, size)), np.float32))
        return np.ascontiguousarray(pixels.transpose(2, 0, 1) / 127.5 - 1)
