"""A model's own way from a picture to pixels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.processors import image_processor
from tritonproof.tasks.vision.images import PIXELS
from tritonproof.tensors import Array

_USUAL_SIZE = 224


@dataclass(frozen=True)
class ImageProcessor:
    """Prepares pictures with the model's processor. With none, it only resizes and scales them."""

    own: Any
    config: Any
    # The height and width that a deployment insists on, though the processor keeps each shape.
    forced_sides: tuple[int, ...] | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint, backend: str = "pil") -> "ImageProcessor":
        """Load the model's processor, and warn if it has none."""
        own = image_processor(checkpoint, backend)
        if own is None:
            checkpoint.warnings.append(
                "The model has no preprocessor_config.json, so images were only resized and scaled."
            )
        return cls(own, checkpoint.config)

    @property
    def channels(self) -> int:
        return len(self.black_and_white[0])

    @cached_property
    def fixed_sides(self) -> tuple[int, ...] | None:
        """The height and width of all that it gives, or None if those follow the picture's."""
        wide = self.pixels(Image.new("RGB", (90, 40))).shape[1:]
        return wide if wide == self.black_and_white[0].shape[1:] else None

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

    @property
    def _is_grey(self) -> bool:
        timm_shape = getattr(self.own, "data_config", {}).get("input_size", [3])
        return 1 in (getattr(self.config, "num_channels", 3), timm_shape[0])

    @cached_property
    def black_and_white(self) -> tuple[Array, ...]:
        """What it makes of a black picture, and of a white one."""
        return tuple(self.pixels(Image.new("RGB", (64, 64), shade)) for shade in ("black", "white"))
