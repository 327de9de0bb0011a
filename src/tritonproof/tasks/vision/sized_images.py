"""Probes for a model that takes pictures of any height and width."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

from tritonproof.core.check_names import CheckName
from tritonproof.spec import Limits
from tritonproof.tasks.codec import Probe, Random, stacked
from tritonproof.tasks.vision.image_processor import ImageProcessor
from tritonproof.tasks.vision.images import PIXEL_MASK, PIXELS, ImageSpace, made_up_picture
from tritonproof.tensors import Array, Arrays, Capacity

# Detectors that pick 300 proposals need a picture of this size to find so many.
_SMALL_SIDE = 128
# Backbones halve a picture five times.
_STRIDE = 32


@dataclass(frozen=True)
class SizedImageSpace(ImageSpace):
    """Most probes are small, to save time. A few have the sizes that the processor gives."""

    # The shorter and the longer side of the largest picture that the processor gives.
    largest: tuple[int, int]
    may_pad: bool

    @classmethod
    def of(
        cls,
        processor: ImageProcessor,
        with_mask: Callable[[Array], Arrays],
        capacity: Capacity,
        limits: Limits,
        random: Random,
    ) -> "SizedImageSpace":
        """Return the space of that processor, inside the user's limits."""
        own = processor.pixels(Image.new("RGB", (1000, 600))).shape[1:]
        short, long = (min(side, limits.max_length or side) for side in own)
        side = max(min(_SMALL_SIDE, short), limits.min_length)
        return cls(
            lambda picture: with_mask(processor.pixels(picture, resize=False)),
            capacity,
            (side, side),
            random,
            (short, long),
            "right" in limits.padding,
        )

    @property
    def max_length(self) -> int:
        return self.largest[1]

    @property
    def longest_accepted(self) -> None:
        return None

    def rows_within(self, length: int, tokens: int) -> int:
        return 1

    def batch(self, rows: int, length: int) -> Arrays:
        height, width = self.sides
        width = min(width + length // _STRIDE * _STRIDE, self.max_length)
        return self._sized(rows, *(self.largest if length >= self.max_length else (height, width)))

    def shape_probes(self) -> Mapping[CheckName, list[Probe]]:
        side = self.sides[0]
        sizes = [(side + 1, side + 7), (2 * side - 1, side + 15), (side, 3 * side + 2)]
        sizes += [(2 * side + _STRIDE, 2 * side)]
        fitting = [size for size in sizes if max(size) <= self.max_length] + [self.largest[::-1]]
        lengths = [Probe(f"{w} × {h}", self._sized(1, h, w)) for h, w in fitting]
        return {CheckName.LENGTHS: lengths, **self._padding(), **super().shape_probes()}

    def _made_up(self) -> Image.Image:
        return made_up_picture(self.random, *self.sides[::-1])

    def _sized(self, rows: int, height: int, width: int) -> Arrays:
        count = self.capacity.rows_for(rows)
        pictures = (made_up_picture(self.random, width, height) for _ in range(count))
        return stacked([self.prepare(picture) for picture in pictures])

    def _padding(self) -> Mapping[CheckName, list[Probe]]:
        """A processor pads the pictures of a batch below and on the right."""
        inputs = self.batch(2, 2 * _STRIDE)
        if PIXEL_MASK not in inputs:
            return {}
        for array in (inputs[PIXELS], inputs[PIXEL_MASK]):
            height, width = np.array(array.shape[-2:]) * 2 // 3
            array[0, ..., height:, :] = 0
            array[-1, ..., width:] = 0
        return {
            CheckName.PADDING: [Probe("pictures of unlike size", inputs)] if self.may_pad else []
        }
