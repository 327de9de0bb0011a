"""A deployment that takes image files or decoded pictures, where the reference prepares them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from tritonproof.core.binding import BATCH, Port
from tritonproof.tasks.codec import (
    EncodedRow,
    InputSpace,
    Random,
)
from tritonproof.tasks.edits.base import Ask, Editor
from tritonproof.tasks.edits.pictures import PictureEditor, as_image, has_no_tie
from tritonproof.tasks.media_codec import file_port
from tritonproof.tasks.vision import pixel_mistakes
from tritonproof.tasks.vision.images import picture_of
from tritonproof.tasks.vision.picture_probes import PictureSpace
from tritonproof.tasks.vision.picture_requests import IMAGE, PictureRequests
from tritonproof.tensors import FLOAT_TYPES, Array, Arrays, Signature, TensorInfo

_CHANNELS = (3, 1)


def picture_ports(offered: Signature) -> list[Port]:
    """Return the port of a deployment that takes files or decoded pictures. Else none."""
    required = [info for info in offered.inputs if not info.optional]
    if len(required) != 1 or required[0].datatype not in ("BYTES", "UINT8"):
        return []
    [info] = required
    if info.datatype == "BYTES" or len(info.shape) < 3:
        return [file_port(IMAGE, info)]
    return [decoded_port(info)]


def decoded_port(info: TensorInfo) -> Port:
    """Return the port of an input that takes a picture's levels, from 0 to 255."""
    first, _, last = info.shape[-3:]
    by_channel = first in _CHANNELS and last not in _CHANNELS
    channels = first if by_channel else last if last in _CHANNELS else 3
    axes = (channels, "height", "width") if by_channel else ("height", "width", channels)
    kind: Literal["float", "integer"] = "float" if info.datatype in FLOAT_TYPES else "integer"
    return Port(IMAGE, kind, 255, axes=(BATCH, *axes), served=info.name)


@dataclass
class PictureCodec(PictureRequests):
    """Sends each example's file as it is, or its decoded pixels."""

    # Whether scenes are made for it from the objects in the examples.
    may_find_objects: bool = field(default=False, kw_only=True)

    def encode(self, examples: Sequence[Any]) -> list[EncodedRow]:
        def row(example: Any) -> Arrays:
            # It is opened in any case, so that a broken file is named.
            picture = picture_of(example)
            return self._row((self.takes_files and example.content()) or picture)

        side = max(self.usual_size)
        return [EncodedRow(n, side, row(each)) for n, each in enumerate(examples)]

    def space(self, random: Random) -> InputSpace:
        return PictureSpace(self, random)

    def space_like(self, requests: Sequence[Arrays], random: Random) -> InputSpace:
        return PictureSpace(self, random, [self.pictures_in(each)[0] for each in requests])

    def editors(self, requests: Sequence[Arrays], ask: Ask, random: Random) -> Sequence[Editor]:
        def read(request: Arrays) -> Array:
            return np.asarray(self.pictures_in(request)[0])

        def write(_: Arrays, levels: Array) -> Arrays | None:
            picture = as_image(levels)
            request = self.request([picture])
            is_excluded = self.traits(request).kinds & set(self.limits.exclude)
            return request if self.limits.allow(*picture.size) and not is_excluded else None

        def pad_file(request: Arrays, count: int) -> Arrays:
            return self.request([self._files_in(request)[0].ljust(count, b"\0")])

        padding = pad_file if self.takes_files else None
        is_untied = partial(has_no_tie, ask) if self.may_find_objects else None
        is_free = not self.fixed_size
        return [PictureEditor(read, write, requests, random, is_free, is_untied, padding)]

    def compare_prepared(self, inputs: Arrays, tensors: Arrays) -> dict[str, str | None]:
        is_ragged = self.keeps_shape and len(inputs[IMAGE]) > 1
        return {} if is_ragged else pixel_mistakes.compare_pixels(self, inputs, tensors)
