"""What the team runs without Triton: the network in torch, from a picture's file to its boxes."""

import io

import numpy as np
import torch
from network import SIDE, Detector
from PIL import Image, ImageOps

MIN_SCORE = 0.4
MAX_OVERLAP = 0.35
MAX_BOXES = 20


def build():
    network = Detector()

    def detect(image):
        picture = ImageOps.exif_transpose(Image.open(io.BytesIO(image.item()))).convert("RGB")
        scale = SIDE / max(picture.size)
        size = [max(round(side * scale), 1) for side in picture.size]
        margin = tuple((SIDE - side) // 2 for side in size)
        square = Image.new("RGB", (SIDE, SIDE), (114, 114, 114))
        square.paste(picture.resize(size, Image.Resampling.BILINEAR), margin)
        with torch.no_grad():
            [rows] = network(torch.tensor(np.array(square)).permute(2, 0, 1)[None] / 255).numpy()

        rows = rows[rows[:, 4] > MIN_SCORE]
        corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
        # Moved far apart, boxes of two classes never suppress one another.
        kept = suppress(corners + 1000 * rows[:, 5:], rows[:, 4])[:MAX_BOXES]
        boxes = ((corners[kept] - margin * 2) / scale).clip(0, picture.size * 2)
        return {"boxes": boxes, "scores": rows[kept, 4], "classes": rows[kept, 5].astype(int)}

    return detect


def suppress(corners, scores):
    areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    left = np.argsort(-scores, kind="stable")
    kept = []
    while left.size:
        best, left = left[0], left[1:]
        kept.append(best)
        starts = np.maximum(corners[best, :2], corners[left, :2])
        shared = (np.minimum(corners[best, 2:], corners[left, 2:]) - starts).clip(0).prod(axis=1)
        left = left[shared <= MAX_OVERLAP * (areas[best] + areas[left] - shared)]
    return kept
