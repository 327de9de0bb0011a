"""Fit a frame into the network's square, and say how, so that the boxes can be put back."""

import numpy as np
from PIL import Image
from step import ScriptStep

SIDE = 64
MARGIN_LEVEL = 30


class TritonPythonModel(ScriptStep):
    def answer(self, frame):
        picture = frame[0]
        height, width = picture.shape[:2]
        scale = min(SIDE / height, SIDE / width)
        if scale > 1:
            scale = 1.0
        size = (max(round(width * scale), 1), max(round(height * scale), 1))
        if size != (width, height):
            picture = np.asarray(Image.fromarray(picture).resize(size, Image.Resampling.BILINEAR))
        left = (SIDE - size[0]) // 2
        top = (SIDE - size[1]) // 2
        square = np.full((SIDE, SIDE, 3), MARGIN_LEVEL, np.float32)
        square[top : top + size[1], left : left + size[0]] = picture
        placing = np.array([[scale, left, top, width, height]], np.float32)
        return {"planes": square.transpose(2, 0, 1)[None] / 255, "placing": placing}
