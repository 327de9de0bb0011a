"""Pictures from files, and made-up ones for probes."""

import io
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL import Image, ImageOps

from tritonproof.errors import InputError, first_line
from tritonproof.tasks.codec import Bounds, InputSpace, Probe, Random
from tritonproof.tensors import Array, Arrays, Capacity

PIXELS = "pixel_values"
MAX_PIXELS = 120_000_000


def open_picture(source: str | bytes, where: str, upright: bool = True) -> Any:
    """Open a file or its bytes in RGB, and by default turned upright as a viewer shows it."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file,
        ):
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels, which is the limit")
            picture = ImageOps.exif_transpose(file) if upright else file
            if picture.mode.startswith("I"):
                # Pillow would clip 16-bit grey to white.
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return picture.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{where}: cannot read the image: {first_line(error)}. Mend or remove it."
        ) from error


def made_up_picture(random: Random, width: int = 160, height: int = 120) -> Any:
    """Return coloured blobs at several scales, since a trained model sees little in noise."""
    layers = [
        Image.fromarray(random.integers(256, size=(cells, cells, 3), dtype=np.uint8)).resize(
            (width, height), Image.Resampling.BICUBIC
        )
        for cells in (3, 9, 40)
    ]
    return Image.blend(Image.blend(layers[0], layers[1], 0.45), layers[2], 0.2)


EXTREMES: Mapping[str, Callable[[Array], Array]] = {
    "black": lambda pixels: pixels * 0,
    "white": lambda pixels: pixels * 0 + 255,
    "grey": lambda pixels: pixels[..., :1].repeat(3, axis=2),
    "red alone": lambda pixels: pixels * np.array([1, 0, 0], np.uint8),
    "blue alone": lambda pixels: pixels * np.array([0, 0, 1], np.uint8),
    "full contrast": lambda pixels: (pixels > 127) * np.uint8(255),
    "noise": lambda pixels: pixels * np.uint8(97),
}


@dataclass(frozen=True)
class ImageSpace(InputSpace):
    """Made-up pictures, put through the model's own processor."""

    coverage_check: ClassVar[str] = "values"

    prepare: Callable[[Any], Array]
    capacity: Capacity
    side: int
    random: Random

    @property
    def max_length(self) -> int:
        return self.side

    @property
    def bounds(self) -> Bounds:
        ends = [self.prepare(Image.new("RGB", (64, 64), shade)) for shade in ("black", "white")]
        return {PIXELS: (np.minimum(*ends), np.maximum(*ends))}

    def batch(self, rows: int, length: int) -> Arrays:
        pictures = [made_up_picture(self.random) for _ in range(self.capacity.rows_for(rows))]
        return {PIXELS: np.stack([self.prepare(picture) for picture in pictures])}

    def shape_probes(self) -> Mapping[str, list[Probe]]:
        first = self.batch(1, 0)[PIXELS]
        patched = first.copy()
        patched[..., -32:, -32:] *= -1
        changes = {
            "a plain image": first,
            "another last corner": patched,
            "mirrored": first[..., ::-1],
            "rotated": first[..., ::-1, ::-1],
            "channels reversed": first[:, ::-1],
        }
        return {"look-alikes": [Probe(label, {PIXELS: a.copy()}) for label, a in changes.items()]}

    def coverage_probes(self) -> tuple[list[Probe], str]:
        probes = []
        for label, change in EXTREMES.items():
            picture = Image.fromarray(change(np.asarray(made_up_picture(self.random))))
            probes.append(Probe(label, self.capacity.fill({PIXELS: self.prepare(picture)[None]})))
        return probes, ", ".join(EXTREMES)
