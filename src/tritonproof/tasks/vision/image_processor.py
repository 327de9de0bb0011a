"""A model's own way from a picture to pixels, and a script that does the same with Pillow alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from tritonproof.errors import InputError
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.processors import image_processor
from tritonproof.processing.images import PreparePixels
from tritonproof.tasks.vision.images import PIXELS, made_up_picture
from tritonproof.tensors import Array

_USUAL_SIZE = 224
# A script must match the processor on pictures of these sizes, which round in different ways.
_TRIAL_SIZES = ((97, 61), (333, 500), (451, 300), (300, 77), (130, 131), (64, 64))


@dataclass(frozen=True)
class ImageProcessor:
    """Prepares pictures with the model's processor. With none, it only resizes and scales them."""

    own: Any
    config: Any
    # The height and width that a deployment insists on, though the processor keeps each shape.
    forced_sides: tuple[int, ...] | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ImageProcessor":
        """Load the model's processor, and warn if it has none."""
        own = image_processor(checkpoint)
        if own is None:
            checkpoint.warnings.append(
                "The model has no preprocessor_config.json, so images were only resized and scaled."
            )
        return cls(own, checkpoint.config)

    @property
    def channels(self) -> int:
        return len(self._black_and_white[0])

    @cached_property
    def fixed_sides(self) -> tuple[int, ...] | None:
        """The height and width of all that it gives, or None if those follow the picture's."""
        wide = self.pixels(Image.new("RGB", (90, 40))).shape[1:]
        return wide if wide == self._black_and_white[0].shape[1:] else None

    def pixels(self, picture: Any, resize: bool = True) -> Array:
        """Return the model's input for one RGB picture."""
        picture = picture.convert("L") if self._is_grey else picture
        if self.forced_sides:
            picture = picture.resize(self.forced_sides[::-1], Image.Resampling.BILINEAR)
        if self.own is None:
            size = getattr(self.config, "image_size", None) or _USUAL_SIZE
            sides = (size, size) if isinstance(size, int) else tuple(size)[::-1]
            levels = np.atleast_3d(np.asarray(picture.resize(sides), np.float32))
            return np.ascontiguousarray(levels.transpose(2, 0, 1) / 127.5 - 1)
        options = {} if resize and not self.forced_sides else {"do_resize": False}
        return np.asarray(self.own(picture, return_tensors="pt", **options)[PIXELS][0], np.float32)

    def script(self) -> PreparePixels:
        """Return the first script that gives this processor's pixels, or raise InputError."""
        random = np.random.default_rng(0)
        pictures = [made_up_picture(random, *size) for size in _TRIAL_SIZES]
        trials = [(picture, self.pixels(picture)) for picture in pictures]
        for script in self._candidates():
            pairs = ((script.pixels(picture), own) for picture, own in trials)
            if all(a.shape == b.shape and np.allclose(a, b, 1e-5, 1e-5) for a, b in pairs):
                return script
        raise InputError(
            f"{type(self.own).__name__} does more than resize, crop and scale a picture, so no "
            "script without transformers is known to match it. Leave out --interface raw."
        )

    @property
    def _is_grey(self) -> bool:
        timm_shape = getattr(self.own, "data_config", {}).get("input_size", [3])
        return 1 in (getattr(self.config, "num_channels", 3), timm_shape[0])

    @cached_property
    def _black_and_white(self) -> tuple[Array, ...]:
        return tuple(self.pixels(Image.new("RGB", (64, 64), shade)) for shade in ("black", "white"))

    def _candidates(self) -> Iterator[PreparePixels]:
        middles = (a[:, a.shape[1] // 2, a.shape[2] // 2].tolist() for a in self._black_and_white)
        black, white = middles
        crop = list(self.fixed_sides[::-1]) if self.fixed_sides else None
        order = list(range(self.channels))
        orders = (order, order[::-1])
        resample = self._resample
        # YOLOS rounds each side down to its patches.
        variations = product((1, 16), self._resizings(crop), (False, True), orders)
        for multiple, (size, shortest, longest), rounds, channels in variations:
            yield PreparePixels(
                size, shortest, longest, resample, crop, rounds, channels, black, white, multiple
            )

    def _resizings(self, crop: list[int] | None) -> Iterator[tuple[Any, Any, Any]]:
        """Yield each size, or shortest and longest side, that the settings could mean."""
        size = dict(getattr(self.own, "size", None) or {})
        timm = getattr(self.own, "data_config", {})
        share = timm.get("crop_pct") or getattr(self.own, "crop_pct", None)
        if size.get("width"):
            yield [size["width"], size["height"]], None, None
        if size.get("shortest_edge"):
            yield None, size["shortest_edge"], size.get("longest_edge")
        if crop and share:
            yield None, int(min(crop) / share), None
            yield [int(side / share) for side in crop], None, None
        if crop:
            yield crop, None, None

    @property
    def _resample(self) -> int:
        if name := getattr(self.own, "data_config", {}).get("interpolation"):
            return int(Image.Resampling[name.upper()])
        return int(getattr(self.own, "resample", Image.Resampling.BICUBIC))
