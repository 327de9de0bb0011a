"""A deployment that takes image files or decoded pictures, where the reference prepares them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from tritonproof.errors import InputError, RequestFailed, first_line
from tritonproof.runners.binding import BATCH, Port
from tritonproof.tasks.codec import (
    BatchTraits,
    EncodedRow,
    InputSpace,
    Random,
    stacked,
)
from tritonproof.tasks.media_codec import MediaCodec, file_port
from tritonproof.tasks.vision import pixel_mistakes
from tritonproof.tasks.vision.images import PIXEL_MASK, PIXELS, open_picture, picture_of
from tritonproof.tasks.vision.picture_probes import PictureSpace, describe_file, saved
from tritonproof.tensors import DYNAMIC, Array, Arrays, Signature

IMAGE = "image"
_CHANNELS = (3, 1)
# A processor that keeps a picture's shape bounds its longer side, so a strip costs little.
_STRIP = (400, 40)


def picture_ports(offered: Signature) -> list[Port]:
    """Return the port of a deployment that takes files or decoded pictures. Else none."""
    required = [info for info in offered.inputs if not info.optional]
    if len(required) != 1 or required[0].datatype not in ("BYTES", "UINT8"):
        return []
    [info] = required
    if info.datatype == "BYTES" or len(info.shape) < 3:
        return [file_port(IMAGE, info)]
    first, _, last = info.shape[-3:]
    by_channel = first in _CHANNELS and last not in _CHANNELS
    channels = first if by_channel else last if last in _CHANNELS else 3
    axes = (channels, "height", "width") if by_channel else ("height", "width", channels)
    return [Port(IMAGE, "integer", 255, axes=(BATCH, *axes), served=info.name)]


@dataclass
class PictureCodec(MediaCodec):
    """Sends each example's file as it is, or its decoded pixels."""

    # The deployment's shape for its input, with the batch axis.
    served_shape: tuple[int, ...]
    # From a picture to the model's pixels.
    prepare_one: Callable[[Any], Array]
    # Whether the model's input has each picture's own shape.
    keeps_shape: bool
    # Whether the model also takes a mask of its pixels.
    has_mask: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.native_size = self._find_native_size()

    @cached_property
    def fixed_size(self) -> tuple[int, int] | None:
        """The width and height of a decoded picture, if the deployment fixes them."""
        sizes = dict(zip(self.port.axes, self.served_shape, strict=False))
        size = (sizes.get("width", DYNAMIC), sizes.get("height", DYNAMIC))
        return None if DYNAMIC in size else size

    @property
    def usual_size(self) -> tuple[int, int]:
        """The size of the probes that are not about size."""
        other = _STRIP if self.keeps_shape else self.native_size or (320, 240)
        return self.fixed_size or other

    def pictures_in(self, inputs: Arrays, upright: bool = True) -> list[Any]:
        """Return each row of a request as an RGB picture."""
        if self.takes_files:
            return [open_picture(each, "a request", upright) for each in self._files_in(inputs)]
        rows = inputs[IMAGE].astype(np.uint8)
        rows = rows if self.port.axes[1] == "height" else np.moveaxis(rows, 1, -1)
        return [Image.fromarray(r[..., 0] if r.shape[2] == 1 else r).convert("RGB") for r in rows]

    def prepare(self, inputs: Arrays) -> Arrays:
        """Return the model's own inputs for a request."""
        return stacked(self._prepared(inputs)[1])

    def encode(self, examples: Sequence[Any]) -> list[EncodedRow]:
        def row(example: Any) -> Arrays:
            # It is opened in any case, so that a broken file is named.
            picture = picture_of(example)
            return self._row((self.takes_files and example.content()) or picture)

        side = max(self.usual_size)
        return [EncodedRow(n, side, row(each)) for n, each in enumerate(examples)]

    def space(self, random: Random) -> InputSpace:
        return PictureSpace(self, random)

    def traits(self, inputs: Arrays) -> BatchTraits:
        try:
            if self.takes_files:
                sizes, kinds = zip(*map(describe_file, self._files_in(inputs)), strict=True)
            else:
                sizes, kinds = tuple(each.size for each in self.pictures_in(inputs)), ()
        except OSError:
            return BatchTraits(len(inputs[IMAGE]), 1, unit="pixels")
        resized = {"resized"} if set(sizes) != {self.native_size} else set()
        return BatchTraits(
            len(sizes), max(map(max, sizes)), unit="pixels", kinds=frozenset(resized.union(*kinds))
        )

    def is_approximate(self, inputs: Arrays) -> bool:
        return self.resampling_is_free and bool(self.traits(inputs).kinds & {"resized", "jpeg"})

    def compare_prepared(self, inputs: Arrays, tensors: Arrays) -> dict[str, str | None]:
        is_ragged = self.keeps_shape and len(inputs[IMAGE]) > 1
        return {} if is_ragged else pixel_mistakes.compare_pixels(self, inputs, tensors)

    def _find_native_size(self) -> tuple[int, int] | None:
        """Search for a size of picture that the processor crops at most, and does not resize."""
        if self.keeps_shape:
            return None
        height, width = self.prepare_one(Image.new("RGB", (64, 64))).shape[1:]
        random = np.random.default_rng(0)
        for size in ((width + more, height + more) for more in range(width // 2 + 2)):
            noise = Image.fromarray(random.integers(2, size=size[::-1], dtype=np.uint8) * 255)
            if len(np.unique(self.prepare_one(noise.convert("RGB"))[0])) <= 2:
                return size
        return None

    def _prepared(self, inputs: Arrays) -> tuple[list[Any], list[Arrays]]:
        try:
            pictures = self.pictures_in(inputs)
            rows = [{PIXELS: self.prepare_one(picture)} for picture in pictures]
        except (InputError, ValueError) as error:
            raise RequestFailed(first_line(error)) from error
        if self.has_mask:
            rows = [row | {PIXEL_MASK: np.ones_like(row[PIXELS][0], np.int64)} for row in rows]
        return pictures, rows

    def _as_file(self, item: Any) -> bytes:
        return saved(item, "JPEG" if "png" in self.limits.exclude else "PNG")

    def _as_array(self, item: Any) -> Array:
        picture = item.resize(self.fixed_size) if self.fixed_size else item
        array = np.atleast_3d(np.asarray(picture.convert("L" if 1 in self.port.axes else "RGB")))
        return array if self.port.axes[1] == "height" else np.moveaxis(array, -1, 0)
