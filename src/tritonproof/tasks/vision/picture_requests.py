"""The requests of a deployment that takes image files or decoded pictures."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from tritonproof.errors import InputError, RequestFailed, first_line
from tritonproof.tasks.codec import (
    BatchTraits,
    stacked,
)
from tritonproof.tasks.media_codec import MediaCodec
from tritonproof.tasks.vision.images import PIXEL_MASK, PIXELS
from tritonproof.tasks.vision.picture_files import open_picture, saved
from tritonproof.tensors import DYNAMIC, Array, Arrays

IMAGE = "image"
# A processor that keeps a picture's shape bounds its longer side, so a strip costs little.
_STRIPS = ((400, 40), (400, 100), (320, 240))
_LEAST_SIDE = 16
_KIND_OF_MODE = {"L": "grey", "LA": "alpha", "P": "palette", "RGBA": "alpha", "CMYK": "cmyk"}


def describe_file(content: bytes) -> tuple[tuple[int, int], set[str]]:
    """Return an image file's size, and its kinds as `limits.exclude` names them."""
    with Image.open(io.BytesIO(content)) as file:
        kinds = {str(file.format).lower()}
        if file.mode in _KIND_OF_MODE:
            kinds.add(_KIND_OF_MODE[file.mode])
        # Damaged EXIF raises errors of many kinds.
        with suppress(Exception):
            if file.getexif().get(ExifTags.Base.Orientation) in range(2, 9):
                kinds.add("exif")
        return file.size, kinds


@dataclass
class PictureRequests(MediaCodec):
    """Puts pictures into requests, as files or decoded, and reads them back."""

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

    @cached_property
    def usual_size(self) -> tuple[int, int]:
        """The size of the probes that are not about size."""
        if self.fixed_size or not self.keeps_shape:
            return self.fixed_size or self.native_size or (320, 240)
        # Some processors round a narrow strip's shorter side down to nothing.
        for size in _STRIPS:
            with suppress(ValueError):
                if min(self.prepare_one(Image.new("RGB", size)).shape[1:]) >= _LEAST_SIDE:
                    return size
        return _STRIPS[-1]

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
