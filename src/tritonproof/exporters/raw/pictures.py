"""The scripts of a raw export that takes pictures. They must match the model's own processor."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from tritonproof.errors import InputError
from tritonproof.exporters.raw.steps import (
    Postprocessing,
    Preprocessing,
    RawSteps,
    class_finishing,
    column,
    plain_finishing,
    score_function,
    vector_finishing,
)
from tritonproof.processing.images import ListDetections, PickMask, PreparePixels
from tritonproof.tasks.vision.image_embedding import ImageEmbedding
from tritonproof.tasks.vision.image_processor import ImageProcessor
from tritonproof.tasks.vision.image_task import ImageTask
from tritonproof.tasks.vision.images import made_up_picture
from tritonproof.tasks.vision.object_detection import DETECTIONS, ObjectDetection
from tritonproof.tasks.vision.picture_requests import IMAGE
from tritonproof.tasks.vision.segmentation import MASK, Segmentation
from tritonproof.tensors import DYNAMIC

# A script must match the processor on pictures of these sizes, which round in different ways.
_TRIAL_SIZES = ((97, 61), (333, 500), (451, 300), (300, 77), (130, 131), (64, 64))


def steps_for(task: ImageTask) -> RawSteps:
    """Return the steps before and after the network."""
    rows = None if task.processor.fixed_sides else 1
    before = Preprocessing(pixel_script(task.processor), [column(IMAGE)], ["pillow"], max_rows=rows)
    if isinstance(task, ObjectDetection):
        script = ListDetections(task.labels.names, task.threshold, task.top_k)
        after = Postprocessing(script, [column(DETECTIONS)], ["pillow"])
        return replace(before, extras=[column("image_size", "INT64", 2)]), after
    if isinstance(task, Segmentation):
        mask = column(MASK, "INT32", DYNAMIC, DYNAMIC)
        return before, Postprocessing(PickMask(), [mask], ["pillow"])
    if isinstance(task, ImageEmbedding):
        return before, vector_finishing()
    if task.classes:
        return before, class_finishing(task.classes.names, score_function(task.checkpoint.config))
    return before, plain_finishing(task.outputs)


def pixel_script(processor: ImageProcessor) -> PreparePixels:
    """Return the first script that gives this processor's pixels, or raise InputError."""
    if processor.own is None:
        raise InputError(
            "The model has no preprocessor_config.json, so nothing says how to prepare a picture. "
            "Save its image processor beside it, or leave out --interface raw."
        )
    random = np.random.default_rng(0)
    pictures = [made_up_picture(random, *size) for size in _TRIAL_SIZES]
    trials = [(picture, processor.pixels(picture)) for picture in pictures]
    for script in _candidates(processor):
        pairs = ((script.pixels(picture), own) for picture, own in trials)
        if all(a.shape == b.shape and np.allclose(a, b, 1e-5, 1e-5) for a, b in pairs):
            return script
    raise InputError(
        f"{type(processor.own).__name__} does more than resize, crop and scale a picture, so no "
        "script without transformers is known to match it. Leave out --interface raw."
    )


def _candidates(processor: ImageProcessor) -> Iterator[PreparePixels]:
    middles = (a[:, a.shape[1] // 2, a.shape[2] // 2].tolist() for a in processor.black_and_white)
    black, white = middles
    crop = list(processor.fixed_sides[::-1]) if processor.fixed_sides else None
    order = list(range(processor.channels))
    resample = _resample(processor.own)
    # YOLOS rounds each side down to its patches.
    variations = product(
        (1, 16), _resizings(processor.own, crop), (False, True), (order, order[::-1])
    )
    for multiple, (size, shortest, longest), rounds, channels in variations:
        yield PreparePixels(
            size, shortest, longest, resample, crop, rounds, channels, black, white, multiple
        )


def _resizings(own: Any, crop: list[int] | None) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each size, or shortest and longest side, that the settings could mean."""
    size = dict(getattr(own, "size", None) or {})
    timm = getattr(own, "data_config", {})
    share = timm.get("crop_pct") or getattr(own, "crop_pct", None)
    if size.get("width"):
        yield [size["width"], size["height"]], None, None
    if size.get("shortest_edge"):
        yield None, size["shortest_edge"], size.get("longest_edge")
    if crop and share:
        yield None, int(min(crop) / share), None
        yield [int(side / share) for side in crop], None, None
    if crop:
        yield crop, None, None


def _resample(own: Any) -> int:
    if name := getattr(own, "data_config", {}).get("interpolation"):
        return int(Image.Resampling[name.upper()])
    return int(getattr(own, "resample", Image.Resampling.BICUBIC))
