"""Edits of a picture: its sizes, its brightness, and crops and collages of the user's own."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from PIL import Image

from tritonproof.core.constants import shown_number
from tritonproof.tasks.codec import Random
from tritonproof.tasks.edits import collage
from tritonproof.tasks.edits.base import Ask, Edit, Editor, Measure, Request
from tritonproof.tensors import Array, Arrays

# Image processors take a side of 1 or 3 for the channels.
_LEAST_SIDE = 5
_USUAL_SIDE = 1400
_MOST_SIDE = 4400
_MOST_PIXELS = 6_000_000
_WIDEST_SHAPE = 8
# Backbones halve a picture five times, and some take only sides that allow that.
_STRIDE = 32
# Noise takes three bytes for a pixel in any file that loses nothing, and a header comes on top.
_BYTES_IN_A_PIXEL = 3.1

# From a picture, as [height, width, channel], and a source of chance to another picture.
_Change = Callable[[Array, Random], Array]


def resized(picture: Array, width: int, height: int) -> Array:
    """Resample a picture of any type, with any number of channels."""
    planes = (Image.fromarray(plane) for plane in np.moveaxis(picture.astype(np.float32), 2, 0))
    sampled = [plane.resize((width, height), Image.Resampling.BILINEAR) for plane in planes]
    return np.stack(list(map(np.asarray, sampled)), axis=2)


def as_image(levels: Array) -> Image.Image:
    """Round an edited picture's levels into an image that can be saved."""
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))


def has_no_tie(ask: Ask, request: Arrays) -> bool:
    """Say whether no two of the numbers in the reference's answer are equal."""
    answer = ask(request) or {}
    scores = (a[0][a[0] != 0] for a in answer.values() if a.dtype.kind == "f" and a.ndim > 1)
    return all(len(np.unique(each)) == len(each) for each in scores)


@dataclass(frozen=True)
class PictureEditor(Editor):
    """Edits the picture in a request's first row."""

    read: Callable[[Request], Array]
    # Gives a request with that one picture, whose levels it rounds if it must.
    write: Callable[[Request, Array], Request | None]
    # Plain requests, whose objects are pasted into others.
    requests: Sequence[Request]
    random: Random
    has_free_size: bool
    # Says whether the reference's answer to a flat picture is free of ties, which have no right
    # order. It is None for a model that scores a whole picture, and finds no objects in it.
    is_untied: Callable[[Request], bool] | None = None
    # Adds zeros to the request's file up to that many bytes, where it has one.
    pad_file: Callable[[Request, int], Request | None] | None = None
    optional: bool = False

    def measures(self) -> Sequence[Measure]:
        if not self.has_free_size:
            return ()
        sides = (_LEAST_SIDE, _USUAL_SIDE, _MOST_SIDE)
        areas = (_STRIDE**2, _USUAL_SIDE**2, _MOST_PIXELS)
        found = [
            Measure("pixels of width", partial(self._with_side, 1), *sides, 0, self.optional),
            Measure("pixels of height", partial(self._with_side, 0), *sides, 0, self.optional),
            Measure("pixels on each side", self._square, *sides, 1, self.optional),
            Measure("pixels in all", self._with_area, *areas, 1, self.optional),
        ]
        if self.pad_file:
            sizes = (4 * areas[0], areas[1], 3 * areas[2])
            found.append(Measure("bytes of file", self._with_bytes, *sizes, 1, self.optional))
        return found

    def for_value(self, value: float) -> Iterator[Edit]:
        low, high = self._levels
        level = value * 255 if 0 < value < 1 < high / 2 else value
        for share in (0.8, 1.2):
            if low < level * share < high:
                phrase = f"a picture whose mean level is {shown_number(round(level * share, 3))}"
                yield self._edit(phrase, partial(_at_level, level * share, low, high), 2)
        if self.has_free_size and 1 < value < _WIDEST_SHAPE:
            for axis, word in enumerate(("high as it is wide", "wide as it is high")):
                ratio = round(value * 1.1, 2)
                yield self._edit(
                    f"a picture {ratio:g} times as {word}", partial(_stretched, axis, ratio), 2
                )

    def absences(self) -> Iterator[Edit]:
        is_untied = self.is_untied
        if is_untied is None:
            return

        def black(request: Request) -> Request | None:
            changed = self.write(request, self.read(request) * 0)
            return changed if changed is not None and is_untied(changed) else None

        yield self._edit("a picture with nothing in it", partial(collage.faded, 0.02))
        yield Edit("a black picture", black, optional=True)

    def variations(self) -> Iterator[Edit]:
        yield self._edit("a crop of a picture", partial(_cropped, self.has_free_size))
        if self.has_free_size:
            yield self._edit("a picture of another size", partial(_at_odd_size, 1), optional=True)
            yield self._edit("a picture of another size", partial(_at_odd_size, 1), optional=True)
        if self.is_untied is None:
            return
        if self.has_free_size:
            change = partial(_at_odd_size, _STRIDE)
            yield self._edit("a picture of another size", change, optional=True)
        yield self._edit("fainter objects", partial(collage.faded, self.random.uniform(0.4, 0.95)))
        yield self._edit("a crowd of objects", partial(collage.crowded, self._pictures))
        # A margin, a clip and a least size show only on objects that the frame cuts through.
        for _ in range(2):
            change = partial(_cut_crowd, self._pictures, self.has_free_size)
            yield self._edit("a crowd of objects", change, optional=self.has_free_size)
        for overlaps in (False, False, False, False, True, True):
            phrase = "objects beside or over one another"
            yield self._edit(phrase, partial(collage.pasted, self._pictures, overlaps))

    @cached_property
    def _pictures(self) -> list[Array]:
        return [self.read(request).astype(np.float32) for request in self.requests]

    @cached_property
    def _levels(self) -> tuple[float, float]:
        return min(map(np.min, self._pictures)), max(map(np.max, self._pictures))

    def _edit(self, phrase: str, change: _Change, rank: int = 0, optional: bool = False) -> Edit:
        seed = self.random.integers(2**32)

        def apply(request: Request) -> Request | None:
            picture = self.read(request).astype(np.float32)
            return self.write(request, change(picture, np.random.default_rng(seed)))

        return Edit(phrase, apply, rank, optional and self.optional)

    def _sized(self, request: Request, width: int, height: int) -> Request | None:
        if width * height > _MOST_PIXELS:
            return None
        return self.write(request, resized(self.read(request), width, height))

    def _with_side(self, axis: int, size: int, request: Request) -> Request | None:
        other = self.read(request).shape[1 - axis]
        least = max(size // _WIDEST_SHAPE, _LEAST_SIDE)
        # The other side stays short of a large size, so that this one is the cause of a fault.
        other = max(min(other, size * _WIDEST_SHAPE, _USUAL_SIDE // 2), least)
        return self._sized(request, *((size, other) if axis else (other, size)))

    def _square(self, size: int, request: Request) -> Request | None:
        return self._sized(request, size, size)

    def _with_area(self, area: int, request: Request) -> Request | None:
        height = math.isqrt(area)
        return self._sized(request, math.ceil(area / height), height)

    def _with_bytes(self, count: int, request: Request) -> Request | None:
        assert self.pad_file
        side = math.isqrt(int(count / _BYTES_IN_A_PIXEL))
        noise = np.random.default_rng(0).integers(256, size=(side, side, 3))
        changed = self.write(request, (resized(self.read(request), side, side) + noise) / 2)
        return None if changed is None else self.pad_file(changed, count)


def _at_level(mean: float, low: float, high: float, picture: Array, _: Random) -> Array:
    room = min(mean - low, high - mean) / (high - low)
    return mean + (picture - picture.mean()) * room


def _stretched(axis: int, ratio: float, picture: Array, _: Random) -> Array:
    short = min(*picture.shape[:2], _USUAL_SIDE // _WIDEST_SHAPE)
    long = round(short * ratio)
    return resized(picture, *((long, short) if axis else (short, long)))


def _cropped(has_free_size: bool, picture: Array, random: Random) -> Array:
    sides = np.array(picture.shape[:2])
    kept = np.maximum(sides * random.uniform(0.5, 0.95, 2), np.minimum(sides, _LEAST_SIDE))
    height, width = kept.astype(int)
    top, left = random.integers(sides - (height, width) + 1)
    crop = picture[top : top + height, left : left + width]
    return crop if has_free_size else resized(crop, sides[1], sides[0])


def _cut_crowd(
    others: Sequence[Array], has_free_size: bool, picture: Array, random: Random
) -> Array:
    crop = _cropped(has_free_size, collage.crowded(others, picture, random), random)
    return _at_odd_size(1, crop, random) if has_free_size else crop


def _at_odd_size(multiple: int, picture: Array, random: Random) -> Array:
    sides = np.array(picture.shape[:2]) * 2 ** random.uniform(-0.8, 1.2, 2)
    sides *= min(_USUAL_SIDE / sides.max(), 1)
    height, width = np.maximum(np.ceil(sides / multiple).astype(int) * multiple, _LEAST_SIDE)
    return resized(picture, width, height)
