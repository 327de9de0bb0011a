"""A deployment that takes image files or decoded pictures, where the reference prepares them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from tritonproof.errors import InputError, RequestFailed, first_line
from tritonproof.runners import FunctionRunner, Runner
from tritonproof.runners.binding import BATCH, Port
from tritonproof.spec import Limits
from tritonproof.tasks.codec import (
    BatchTraits,
    Codec,
    EncodedRow,
    InputSpace,
    Prediction,
    Random,
    stacked,
)
from tritonproof.tasks.media import Finish, run_on_items
from tritonproof.tasks.vision import pixel_mistakes
from tritonproof.tasks.vision.images import PIXEL_MASK, PIXELS, open_picture, picture_of
from tritonproof.tasks.vision.picture_probes import PictureSpace, describe_file, saved
from tritonproof.tensors import DYNAMIC, Array, Arrays, Capacity, Signature, bytes_of

IMAGE = "image"
_FILE_BYTES = "bytes"
_CHANNELS = (3, 1)
# A processor that keeps a picture's shape bounds its longer side, so a strip costs little.
_STRIP = (400, 40)


def picture_ports(offered: Signature) -> list[Port]:
    """Return the port of a deployment that takes files or decoded pictures. Else none."""
    required = [info for info in offered.inputs if not info.optional]
    if len(required) != 1 or required[0].datatype not in ("BYTES", "UINT8"):
        return []
    [info] = required
    if info.datatype == "BYTES":
        return [Port(IMAGE, "text", axes=(BATCH,), served=info.name)]
    if len(info.shape) < 3:
        return [Port(IMAGE, "integer", 255, axes=(BATCH, _FILE_BYTES), served=info.name)]
    first, _, last = info.shape[-3:]
    by_channel = first in _CHANNELS and last not in _CHANNELS
    channels = first if by_channel else last if last in _CHANNELS else 3
    axes = (channels, "height", "width") if by_channel else ("height", "width", channels)
    return [Port(IMAGE, "integer", 255, axes=(BATCH, *axes), served=info.name)]


@dataclass
class PictureCodec(Codec):
    """Sends each example's file as it is, or its decoded pixels."""

    port: Port
    # The deployment's shape for that input, with the batch axis.
    served_shape: tuple[int, ...]
    capacity: Capacity
    limits: Limits
    # Whether the user lets the deployment resize and decode in a way of its own.
    resampling_is_free: bool
    # From a picture to the model's pixels, and from its outputs to a prediction.
    prepare_one: Callable[[Any], Array]
    predict_one: Callable[[Arrays], Prediction]
    finish: Finish
    # Whether the model's input has each picture's own shape.
    keeps_shape: bool
    # Whether the model also takes a mask of its pixels.
    has_mask: bool = False
    can_pad: bool = False
    server_pads: bool = False

    def __post_init__(self) -> None:
        # Files of unlike length cannot share an array of bytes.
        if _FILE_BYTES in self.port.axes:
            self.capacity = self.capacity.within(1)

    @property
    def takes_files(self) -> bool:
        return "width" not in self.port.axes

    @cached_property
    def fixed_size(self) -> tuple[int, int] | None:
        """The width and height of a decoded picture, if the deployment fixes them."""
        sizes = dict(zip(self.port.axes, self.served_shape, strict=False))
        size = (sizes.get("width", DYNAMIC), sizes.get("height", DYNAMIC))
        return None if DYNAMIC in size else size

    @cached_property
    def native_size(self) -> tuple[int, int] | None:
        """The size of a picture that the model's processor crops at most, and does not resize."""
        if self.keeps_shape:
            return None
        height, width = self.prepare_one(Image.new("RGB", (64, 64))).shape[1:]
        random = np.random.default_rng(0)
        for size in ((width + more, height + more) for more in range(width // 2 + 2)):
            noise = Image.fromarray(random.integers(2, size=size[::-1], dtype=np.uint8) * 255)
            if len(np.unique(self.prepare_one(noise.convert("RGB"))[0])) <= 2:
                return size
        return None

    @property
    def usual_size(self) -> tuple[int, int]:
        """The size of the probes that are not about size."""
        other = _STRIP if self.keeps_shape else self.native_size or (320, 240)
        return self.fixed_size or other

    def request(self, rows: Sequence[Any]) -> Arrays:
        """Return the request that carries these pictures, or these files' bytes."""
        return self.capacity.fill({IMAGE: np.stack([self._carried(row) for row in rows])})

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
        def row(example: Any) -> Array:
            # It is opened in any case, so that a broken file is named.
            picture = picture_of(example)
            return self._carried((self.takes_files and example.content()) or picture)

        side = max(self.usual_size)
        return [EncodedRow(n, side, {IMAGE: row(each)}) for n, each in enumerate(examples)]

    def predict(
        self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Prediction:
        return self.predict_one(outputs[0])

    def adapt(self, runner: Runner) -> Runner:
        return FunctionRunner(lambda x: run_on_items(runner, *self._prepared(x), self.finish))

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

    def _prepared(self, inputs: Arrays) -> tuple[list[Any], list[Arrays]]:
        try:
            pictures = self.pictures_in(inputs)
            rows = [{PIXELS: self.prepare_one(picture)} for picture in pictures]
        except (InputError, ValueError) as error:
            raise RequestFailed(first_line(error)) from error
        for row in rows if self.has_mask else ():
            row[PIXEL_MASK] = np.ones_like(row[PIXELS][0], np.int64)
        return pictures, rows

    def _files_in(self, inputs: Arrays) -> list[bytes]:
        if self.port.kind == "text":
            return bytes_of(inputs[IMAGE])
        return [row.astype(np.uint8).tobytes() for row in inputs[IMAGE]]

    def _carried(self, row: Any) -> Array:
        if self.takes_files:
            kind = "JPEG" if "png" in self.limits.exclude else "PNG"
            content = row if isinstance(row, bytes) else saved(row, kind)
            is_text = self.port.kind == "text"
            return np.array(content, object) if is_text else np.frombuffer(content, np.uint8)
        picture = row.resize(self.fixed_size) if self.fixed_size else row
        array = np.atleast_3d(np.asarray(picture.convert("L" if 1 in self.port.axes else "RGB")))
        return array if self.port.axes[1] == "height" else np.moveaxis(array, -1, 0)
