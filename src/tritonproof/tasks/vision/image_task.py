"""The base of every task whose model takes a picture."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, Binding, Port
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.processors import image_backends
from tritonproof.models.skeleton import takes_input
from tritonproof.spec import Spec
from tritonproof.tasks.array_codec import ArrayCodec
from tritonproof.tasks.codec import Codec, InputSpace, Random
from tritonproof.tasks.media import MediaTask, file_columns
from tritonproof.tasks.vision.image_processor import ImageProcessor
from tritonproof.tasks.vision.images import PIXEL_MASK, PIXELS, ImageSpace, picture_of
from tritonproof.tasks.vision.picture_requests import IMAGE
from tritonproof.tasks.vision.raw_images import PictureCodec, picture_ports
from tritonproof.tasks.vision.sized_images import SizedImageSpace
from tritonproof.tensors import DYNAMIC, Array, Arrays, Signature

_FREE_SIDES = ("height", "width")
# Where a processor keeps each picture's shape, a made-up one costs as much as a large photo.
_FEW_SAMPLES = 4


class ImageTask(MediaTask):
    """Serves a model on pixels, pictures or files. A subclass names its outputs and scores them."""

    file_columns = file_columns("image", "img")

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        self.columns = (*self.file_columns, "id")
        self.processor = ImageProcessor.of(checkpoint)
        sides = self.processor.fixed_sides
        pixels = Port(
            PIXELS, "float", axes=(BATCH, self.processor.channels, *(sides or _FREE_SIDES))
        )
        self.inputs = (pixels,)
        if not sides:
            self._sample_size = _FEW_SAMPLES
        if not sides and takes_input(checkpoint.skeleton(self.auto_class), PIXEL_MASK):
            mask = Port(PIXEL_MASK, "integer", 1, dispensable=True, axes=(BATCH, *_FREE_SIDES))
            self.inputs = (pixels, mask)

    def export_example(self) -> Arrays:
        # Free sides differ, so that the tracer takes no two axes for one.
        sides = self.processor.fixed_sides or (160, 224)
        example = {PIXELS: np.zeros((2, self.processor.channels, *sides), np.float32)}
        return example | {port.name: np.ones((2, *sides), np.int64) for port in self.inputs[1:]}

    def input_ports(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        return picture_ports(offered) or self.inputs

    def preparations(self, binding: Binding) -> Mapping[str, str]:
        if IMAGE not in binding.inputs or self.processor.own is None:
            return {}
        backends = image_backends(self.checkpoint)
        return {
            each: f"prepares pictures as transformers' {each} backend does" for each in backends
        }

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        limits = self._spec.limits
        capacity = binding.capacity.within(limits.max_batch_size)
        processor = self.processor
        if IMAGE in binding.inputs:
            if binding.preparation:
                processor = ImageProcessor.of(self.checkpoint, binding.preparation)
            return PictureCodec(
                binding.input_ports[0],
                capacity,
                limits,
                resampling_is_free=self._spec.resampling == "quality",
                predict_one=self.predict,
                finish=self._finisher(binding),
                served_shape=binding.inputs[IMAGE].shape,
                prepare_one=processor.pixels,
                keeps_shape=not processor.fixed_sides,
                has_mask=len(self.inputs) > 1,
            )
        served = {name: info.shape[-2:] for name, info in binding.inputs.items()}
        if not processor.fixed_sides and len(served[PIXELS]) == 2 and DYNAMIC not in served[PIXELS]:
            processor = replace(processor, forced_sides=served[PIXELS])

        def with_mask(pixels: Array) -> Arrays:
            if PIXEL_MASK not in served:
                return {PIXELS: pixels}
            # Some graphs take the mask at a fixed size, since the model shrinks it anyway.
            sides = zip(served[PIXEL_MASK], pixels.shape[1:], strict=True)
            shape = [own if fixed == DYNAMIC else fixed for fixed, own in sides]
            return {PIXELS: pixels, PIXEL_MASK: np.ones(shape, np.int64)}

        def space(random: Random) -> InputSpace:
            if sides := processor.fixed_sides:
                return ImageSpace(lambda p: with_mask(processor.pixels(p)), capacity, sides, random)
            return SizedImageSpace.of(processor, with_mask, capacity, limits, random)

        return ArrayCodec(
            capacity,
            lambda example: with_mask(processor.pixels(picture_of(example))),
            self.predict,
            space,
            lambda inputs: max(inputs[PIXELS].shape[2:]),
            "pixels",
        )
