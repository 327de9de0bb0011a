"""Scripts that turn image files into pixels, and logits into boxes or masks."""

import io
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from .script import Tensors, sigmoid, softmax, text_column

MAX_PIXELS = 120_000_000
# What turns a picture upright, for each EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def turn_of(file: Any) -> Image.Transpose | None:
    """Return what turns an open file upright. An orientation that cannot be read counts as none."""
    try:
        return _TURNS.get(file.getexif().get(ExifTags.Base.Orientation))
    except Exception:  # Damaged EXIF raises errors of many kinds.
        return None


def read_picture(content: bytes) -> Any:
    """Open a file's bytes in RGB, turned upright. Raises ValueError."""
    try:
        with Image.open(io.BytesIO(content)) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels, which is the limit")
            # Loading turns a TIFF by itself. Pillow's exif_transpose would also write the EXIF
            # anew, and so fail on a good picture with one damaged tag.
            file.load()
            turn = turn_of(file)
            picture = file if turn is None else file.transpose(turn)
            return picture.convert("RGB")
    except UnidentifiedImageError as error:
        raise ValueError("it is in no known image format") from error
    except Exception as error:  # Each decoder has errors of its own.
        raise ValueError(str(error) or type(error).__name__) from error


@dataclass
class PreparePixels:
    """Resizes, crops and scales each `image` file."""

    # Either a width and a height, or the shorter side with any bound on the longer one.
    size: list[int] | None
    shortest: int | None
    longest: int | None
    # One of Pillow's filters.
    resample: int
    # The width and height that are kept around the middle.
    crop: list[int] | None
    # torchvision rounds a crop's corner to the nearest pixel, and transformers rounds it down.
    rounds_corner: bool
    # For each of the network's channels: the picture's channel, and what 0 and 255 there become.
    channels: list[int]
    black: list[float]
    white: list[float]
    # A resized side is rounded down to a multiple of this.
    multiple: int = 1

    def __call__(self, tensors: Tensors) -> Tensors:
        pictures = [read_picture(content) for content in tensors["image"].ravel().tolist()]
        pixels = np.stack([self.pixels(picture) for picture in pictures])
        return {
            "pixel_values": pixels,
            "pixel_mask": np.ones_like(pixels[:, 0], np.int64),
            "image_size": np.array([picture.size for picture in pictures]),
        }

    def pixels(self, picture: Any) -> Any:
        """Return what the network takes for one RGB picture."""
        size = self.size or self._scaled(*picture.size)
        if not 0 < size[0] * size[1] <= MAX_PIXELS:
            raise ValueError(f"a picture of {picture.width} × {picture.height} is too narrow")
        picture = picture.convert("L") if len(self.channels) == 1 else picture
        picture = picture.resize(size, self.resample)
        if self.crop:
            margins = ((whole - kept) / 2 for whole, kept in zip(size, self.crop, strict=True))
            left, top = (round(each) if self.rounds_corner else int(each // 1) for each in margins)
            picture = picture.crop((left, top, left + self.crop[0], top + self.crop[1]))
        levels = np.atleast_3d(np.asarray(picture))[..., self.channels] / 255
        scaled = self.black + levels * np.subtract(self.white, self.black)
        return scaled.transpose(2, 0, 1).astype(np.float32)

    def _scaled(self, width: int, height: int) -> list[int]:
        short, long = sorted((width, height))
        wanted: float = self.shortest or short
        if self.longest and long / short * wanted > self.longest:
            wanted = self.longest * short / long
        sides = [round(wanted), int(wanted * long / short)]
        sides = [short, long] if sides[0] == short else sides
        sides = [side - side % self.multiple for side in sides]
        return sides if width < height else sides[::-1]


@dataclass
class ListDetections:
    """Gives each picture's objects in JSON, the likeliest first, with boxes in its own pixels."""

    names: list[str]
    threshold: float
    # For a model that scores each class on its own: how many of all its scores are considered.
    # With None, each query has one class, and the last class means "no object".
    top_k: int | None

    def __call__(self, tensors: Tensors) -> Tensors:
        rows = zip(tensors["logits"], tensors["pred_boxes"], tensors["image_size"], strict=True)
        found = (json.dumps(self._objects(*row), ensure_ascii=False) for row in rows)
        return {"detections": text_column(found)}

    def _objects(self, logits: Any, boxes: Any, size: Any) -> list[Any]:
        if self.top_k is None:
            shares = softmax(logits)[:, :-1]
            shares[np.arange(shares.shape[1]) != shares.argmax(axis=1)[:, None]] = 0
        else:
            shares = sigmoid(logits)
        best = np.argsort(-shares, axis=None, kind="stable")[: self.top_k]
        kept = np.unravel_index(best[shares.flat[best] > self.threshold], shares.shape)
        middles, extents = np.split(boxes.astype(float), 2, axis=1)
        corners = np.hstack([middles - extents / 2, middles + extents / 2]) * np.tile(size, 2)
        return [
            {
                "label": self.names[number],
                "score": float(shares[query, number]),
                "box": dict(zip(("xmin", "ymin", "xmax", "ymax"), corners[query], strict=True)),
            }
            for query, number in zip(*kept, strict=True)
        ]


@dataclass
class PickMask:
    """Gives the number of the best class at each position of the network's map."""

    def __call__(self, tensors: Tensors) -> Tensors:
        if "logits" in tensors:
            return {"mask": tensors["logits"].argmax(axis=1)}
        # Each query has a mask and a class, of which the last means "no object".
        shares = softmax(tensors["class_queries_logits"])[..., :-1]
        masks = sigmoid(tensors["masks_queries_logits"])
        scores = (np.tensordot(*row, (0, 0)) for row in zip(shares, masks, strict=True))
        return {"mask": np.stack([each.argmax(axis=0) for each in scores])}
