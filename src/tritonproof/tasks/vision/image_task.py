"""The base of every task whose model takes a picture."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, Binding, Port
from tritonproof.core.results import Unaccounted
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.processors import image_backends
from tritonproof.models.skeleton import takes_input
from tritonproof.spec import Spec
from tritonproof.tasks.array_codec import ArrayCodec
from tritonproof.tasks.codec import Codec, InputSpace, Random
from tritonproof.tasks.media import MediaTask, file_columns
from tritonproof.tasks.media_codec import IN_BASE64, with_base64
from tritonproof.tasks.vision.float_pictures import ANY_SIZE, FLOAT_FORMS, FloatForm, unnamed_floats
from tritonproof.tasks.vision.image_processor import ImageProcessor
from tritonproof.tasks.vision.images import PIXEL_MASK, PIXELS, ImageSpace, picture_of
from tritonproof.tasks.vision.picture_requests import IMAGE
from tritonproof.tasks.vision.raw_images import PictureCodec, decoded_port, picture_ports
from tritonproof.tasks.vision.sized_images import SizedImageSpace
from tritonproof.tensors import DYNAMIC, Array, Arrays, Signature

_FREE_SIDES = ("height", "width")
# Where a processor keeps each picture's shape, a made-up one costs as much as a large photo.
_FEW_SAMPLES = 4


class ImageTask(MediaTask):
    """Serves a model on pixels, pictures or files. A subclass names its outputs and scores them."""

    file_columns = file_columns("image", "img")
    raw_inputs = (IMAGE,)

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
        floats = unnamed_floats(offered, name_map)
        way = floats.reading if floats else None
        if floats and way == ANY_SIZE:
            return [decoded_port(floats)]
        if floats and way in FLOAT_FORMS and FLOAT_FORMS[way] != FloatForm(None, False):
            return [
                FLOAT_FORMS[way].port(self.inputs[0], floats.name, self.processor),
                *self.inputs[1:],
            ]
        return picture_ports(offered) or self.inputs

    def preparations(self, offered: Signature, name_map: Mapping[str, str]) -> Mapping[str, str]:
        if (floats := unnamed_floats(offered, name_map)) and len(floats.shape) > 2:
            [(usual, _), *others] = FLOAT_FORMS.items()
            resizes = {ANY_SIZE: "takes pixels from 0 to 255, and resizes them by itself"}
            is_free = floats.shape[-3:].count(DYNAMIC) > 1 and self.processor.fixed_sides
            return (
                {usual: ""} | (resizes if is_free else {}) | {n: form.phrase for n, form in others}
            )
        ports = picture_ports(offered)
        if not ports:
            return {}
        backends = image_backends(self.checkpoint) if self.processor.own else ("pil",)
        phrase = "prepares pictures as transformers' {} backend does" if backends[1:] else ""
        return with_base64({each: phrase.format(each) for each in backends}, ports[0])

    def unaccounted(
        self, binding: Binding, examples: Sequence[Any], answered_ways: Sequence[str]
    ) -> Sequence[Unaccounted]:
        form = FLOAT_FORMS.get(binding.preparation or "")
        if not (form and form.white and ANY_SIZE in answered_ways):
            return ()
        why = "it takes other sizes too, and does not resize them as the model's processor does"
        return [Unaccounted("picture-sizes", why)]

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        limits = self._spec.limits
        capacity = binding.capacity.within(limits.max_batch_size)
        processor = self.processor
        if IMAGE in binding.inputs:
            way = binding.preparation or ""
            if way.startswith("torchvision"):
                processor = ImageProcessor.of(self.checkpoint, "torchvision")
            return PictureCodec(
                binding.input_ports[0],
                capacity,
                limits,
                resampling_is_free=self._spec.resampling == "quality",
                predict_one=self.predict,
                finish=self._finisher(binding),
                in_base64=way.endswith(IN_BASE64),
                served_shape=binding.inputs[IMAGE].shape,
                prepare_one=processor.pixels,
                keeps_shape=not processor.fixed_sides,
                has_mask=len(self.inputs) > 1,
            )
        served = {name: info.shape[-2:] for name, info in binding.inputs.items()}
        if (form := FLOAT_FORMS.get(binding.preparation or "")) and form.channels_last:
            served[PIXELS] = binding.inputs[PIXELS].shape[-3:-1]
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
