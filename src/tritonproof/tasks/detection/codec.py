"""Speak to a detector whose boxes are compared as sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, Binding, Port
from tritonproof.errors import InputError
from tritonproof.tasks.codec import CodecWrapper, EncodedRow
from tritonproof.tasks.detection.boxes import CLASS, EXTRA, POSITION, SCORE, Boxes, Size
from tritonproof.tasks.detection.layouts import BoxLayout, is_within
from tritonproof.tasks.vision.carried import CarriedPicture
from tritonproof.tensors import Array, Arrays, row_count

# Each is how many levels of 255 are added, and in patches of how many cells a side. With 0 each
# value has its own, and with 1 the whole picture moves as one.
_NOISES = ((1, 0), (1, 1))
_NOISES_AT_LOW_PRECISION = ((1, 24), (2, 48), (2, 1), (3, 12), (4, 0), (4, 32), (5, 64))


def with_boxes(binding: Binding, layout: BoxLayout, has_extra: bool) -> Binding:
    """Add a deployment's boxes to the binding of its inputs and its other outputs."""
    offered = binding.signature
    holders = {
        CLASS: layout.holder_of("class", "name") or layout.carrier,
        EXTRA: layout.holder_of("extra") if has_extra else None,
        SCORE: layout.holder_of("score"),
        POSITION: layout.carrier,
    }
    infos = {
        name: next(info for info in offered.outputs if is_within(key, info.name))
        for name, key in holders.items()
        if key
    }
    ports = {
        POSITION: Port(POSITION, "float", axes=(BATCH, "boxes", 4)),
        SCORE: Port(SCORE, "float", axes=(BATCH, "boxes")),
        CLASS: Port(CLASS, "text", axes=(BATCH, "boxes")),
        EXTRA: Port(EXTRA, "float", axes=(BATCH, "boxes", "values")),
    }
    used = {i.name for i in offered.outputs if any(is_within(key, i.name) for key in layout.fields)}
    return replace(
        binding,
        outputs={**binding.outputs, **infos},
        output_ports=(*binding.output_ports, *(ports[name] for name in infos)),
        spare_outputs=tuple(name for name in binding.spare_outputs if name not in used),
        derive=ResponseReader(layout, has_rows(binding)),
        derived=frozenset(infos),
    )


def has_rows(binding: Binding) -> bool:
    """Say whether a detector's outputs have an axis for the pictures of a request."""
    return bool(binding.signature.max_batch_size) or binding.capacity.max_rows > 1


@dataclass(frozen=True)
class ResponseReader:
    """Turns a response into the outputs that hold its boxes."""

    layout: BoxLayout
    has_rows: bool

    def __call__(self, outputs: Arrays) -> Arrays:
        own = [a for name, a in outputs.items() if is_within(self.layout.carrier, name)]
        rows = len(own[0]) if self.has_rows and own and own[0].ndim else None
        return self.layout.read_rows(outputs, rows) if rows != 0 else {}


def picture_size(request: Arrays, row: int = 0) -> Size:
    """Return the width and height of the picture in that row of a request."""
    picture = CarriedPicture.find(request, row)
    if picture is None:
        raise InputError(
            "No input of a request holds a picture. Give pictures as --data, or no --task."
        )
    return picture.size


@dataclass
class BoxCodec(CodecWrapper):
    """Predicts boxes in shares of the picture, and knows which requests lie beside one."""

    binding: Binding
    layout: BoxLayout

    def predict(self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]) -> Boxes:
        if POSITION not in outputs[0]:
            return Boxes.of((), ())
        boxes = replace(Boxes.in_row(outputs[0]), extra=None, in_pixels=self.layout.in_pixels)
        size = picture_size({name: array[None] for name, array in rows[0].arrays.items()})
        return boxes.scaled(size, in_pixels=False)

    def neighbours(self, inputs: Arrays) -> Iterator[tuple[Arrays, Arrays]]:
        found = [CarriedPicture.find(inputs, row) for row in range(row_count(inputs))]
        pictures = [each for each in found if each]
        if len(pictures) < len(found):
            return
        shapes = [each.levels.shape for each in pictures]
        noises = _NOISES + (() if self.binding.precision.is_full else _NOISES_AT_LOW_PRECISION)
        for seed, (size, cells) in enumerate(noises):
            changes = [size * _signs(shape, cells, seed) for shape in shapes]
            yield (
                _moved(inputs, pictures, changes),
                _moved(inputs, pictures, [-each for each in changes]),
            )


def _moved(inputs: Arrays, pictures: Sequence[CarriedPicture], changes: Sequence[Array]) -> Arrays:
    rows = [each.moved_by(change) for each, change in zip(pictures, changes, strict=True)]
    return inputs | {pictures[0].name: np.stack(rows)}


def _signs(shape: tuple[int, ...], cells: int, seed: int) -> Array:
    height, width, channels = shape
    grid = (cells, cells, channels if cells > 1 else 1) if cells else shape
    signs = np.random.default_rng(seed).choice(np.array([-1, 1], np.int16), grid)
    return signs[np.arange(height) * grid[0] // height][:, np.arange(width) * grid[1] // width]
