"""Find the picture in a request of which only the tensors are known, and put another there."""

import io
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from tritonproof.errors import InputError
from tritonproof.tasks.vision.picture_files import open_picture, saved, size_of
from tritonproof.tensors import Array, Arrays, bytes_of, is_text

_CHANNELS = (1, 3, 4)
_LEAST_SIDE = 5


@dataclass(frozen=True)
class CarriedPicture:
    """One row of an input: a picture's file, perhaps in base64, or its decoded values."""

    name: str
    row: Array
    # None for decoded values.
    file: bytes | None = None
    in_base64: bool = False

    @classmethod
    def find(cls, request: Arrays, row: int = 0) -> "CarriedPicture | None":
        """Return the first picture in that row of a request."""
        for name, array in request.items():
            own = array[row, ...]
            if _is_decoded(own):
                return cls(name, own)
            for file, in_base64 in _files_in(own):
                with suppress(Exception), Image.open(io.BytesIO(file)):
                    return cls(name, own, file, in_base64)
        return None

    @property
    def size(self) -> tuple[int, int]:
        """Its width and height."""
        if self.file:
            return size_of(self.file, self.name)
        height, width, _ = self.levels.shape
        return width, height

    @cached_property
    def levels(self) -> Array:
        """It as [height, width, channel]. Of several in one row, this is the first."""
        if self.file:
            return np.asarray(open_picture(self.file, self.name))
        first = self.row.reshape(-1, *self.row.shape[-3:])[0]
        return first if self._has_channels_last else np.moveaxis(first, 0, 2)

    def shown(self) -> Any:
        """Return it as an image. Floats are stretched over the whole range of levels."""
        with suppress(InputError):
            levels = self.levels
            if levels.dtype != np.uint8:
                levels = np.nan_to_num(levels.astype(float), posinf=0, neginf=0)
                levels = 255 * (levels - levels.min()) / (np.ptp(levels) or 1)
            levels = levels[..., :3] if levels.shape[2] > 1 else levels[..., 0]
            return Image.fromarray(levels.astype(np.uint8)).convert("RGB")
        return None

    def moved_by(self, change: Array) -> Array:
        """Return the row with that many levels of 255 added to each value of the picture."""
        levels = self.levels
        if levels.dtype.kind == "f":
            moved = (levels + change * (np.ptp(levels) or 1) / 255).astype(levels.dtype)
        else:
            moved = (levels + change).clip(0, 255).astype(levels.dtype)
        if self.file is None:
            row = self.row.copy()
            first = moved if self._has_channels_last else np.moveaxis(moved, 2, 0)
            row.reshape(-1, *row.shape[-3:])[0] = first
            return row
        content = saved(Image.fromarray(moved), compress_level=0)
        if not is_text(self.row):
            return np.frombuffer(content, np.uint8).reshape(*self.row.shape[:-1], -1)
        content = b64encode(content) if self.in_base64 else content
        return np.array([content], object).reshape(self.row.shape)

    @property
    def _has_channels_last(self) -> bool:
        return self.row.shape[-1] in _CHANNELS


def _is_decoded(row: Array) -> bool:
    if row.ndim < 3 or not (row.dtype.kind == "f" or row.dtype == np.uint8):
        return False
    first, middle, last = row.shape[-3:]
    sides = (first, middle) if last in _CHANNELS else (middle, last)
    return (
        bool(row.size) and (first in _CHANNELS or last in _CHANNELS) and min(sides) >= _LEAST_SIDE
    )


def _files_in(row: Array) -> Iterator[tuple[bytes, bool]]:
    """Yield what the row may hold as a file, and whether that was in base64."""
    if row.dtype == np.uint8 and row.ndim and row.size == row.shape[-1]:
        yield row.tobytes(), False
    elif is_text(row) and row.size == 1:
        [content] = bytes_of(row)
        yield content, False
        with suppress(ValueError):
            yield b64decode(content, validate=True), True
