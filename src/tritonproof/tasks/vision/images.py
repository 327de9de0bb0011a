"""Pictures from files, and made-up ones for probes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from tritonproof.core.check_names import CheckName
from tritonproof.core.reference import Bounds
from tritonproof.tasks.codec import InputSpace, Probe, Random, stacked
from tritonproof.tasks.media_example import Media
from tritonproof.tasks.vision.picture_files import open_picture
from tritonproof.tensors import Array, Arrays, Capacity

PIXELS = "pixel_values"
PIXEL_MASK = "pixel_mask"


def picture_of(example: Media) -> Any:
    """Read or make up an example's picture, and return it as a PIL image."""
    if not isinstance(example.source, int):
        return open_picture(example.source, example.where)
    random = np.random.default_rng(example.source)
    picture = made_up_picture(random, *random.integers(40, 500, 2).tolist())
    return picture if example.source % 4 else picture.convert("L").convert("RGB")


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

    # From a picture to one row of the model's inputs.
    prepare: Callable[[Any], Arrays]
    capacity: Capacity
    # The height and width of those inputs.
    sides: tuple[int, ...]
    random: Random

    @property
    def max_length(self) -> int:
        return max(self.sides)

    @property
    def bounds(self) -> Bounds:
        pictures = (Image.new("RGB", list(self.sides[::-1]), shade) for shade in ("black", "white"))
        ends = [self.prepare(picture)[PIXELS] for picture in pictures]
        return {PIXELS: (np.minimum(*ends), np.maximum(*ends))}

    def batch(self, rows: int, length: int) -> Arrays:
        return stacked([self.prepare(self._made_up()) for _ in range(self.capacity.rows_for(rows))])

    def shape_probes(self) -> Mapping[CheckName, list[Probe]]:
        inputs = self.batch(1, 0)
        first = inputs[PIXELS]
        patched = first.copy()
        patched[..., -32:, -32:] *= -1
        changes = {
            "a plain image": first,
            "another last corner": patched,
            "mirrored": first[..., ::-1],
            "rotated": first[..., ::-1, ::-1],
            "channels reversed": first[:, ::-1],
        }
        probes = [Probe(label, inputs | {PIXELS: a.copy()}) for label, a in changes.items()]
        return {CheckName.LOOK_ALIKES: probes}

    def coverage_probes(self) -> tuple[list[Probe], str]:
        probes = []
        for label, change in EXTREMES.items():
            picture = Image.fromarray(change(np.asarray(self._made_up())))
            probes.append(Probe(label, self.capacity.fill(stacked([self.prepare(picture)]))))
        return probes, ", ".join(EXTREMES)

    def _made_up(self) -> Image.Image:
        return made_up_picture(self.random)
