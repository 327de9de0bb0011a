"""Turn an upload upright, flatten its colours, and resize and crop it by its shape."""

import io

import numpy as np
from PIL import Image
from step import ScriptStep

RESIZED = 40
CROPPED = 32
ORIENTATION = 274
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


class TritonPythonModel(ScriptStep):
    def answer(self, upload):
        pixels = np.stack([self.prepare(content) for content in upload.ravel()])
        pixels = pixels / 255
        pixels = (pixels - MEAN) / DEVIATION
        return {"planes": pixels.transpose(0, 3, 1, 2)}

    def prepare(self, content):
        picture = self.upright(Image.open(io.BytesIO(content)))
        if picture.mode not in ("RGB", "L"):
            picture = picture.convert("RGB")
        width, height = picture.size
        if width < height:
            size = (RESIZED, int(RESIZED * height / width))
        else:
            size = (int(RESIZED * width / height), RESIZED)
        if size != picture.size:
            picture = picture.resize(size, Image.Resampling.BICUBIC)
        levels = np.asarray(picture, np.float32)
        if levels.ndim == 2:
            levels = np.stack([levels] * 3, axis=-1)
        top = (levels.shape[0] - CROPPED) // 2
        left = (levels.shape[1] - CROPPED) // 2
        return levels[top : top + CROPPED, left : left + CROPPED]

    def upright(self, picture):
        orientation = picture.getexif().get(ORIENTATION, 1)
        if orientation in (2, 4, 5, 7):
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if orientation in (3, 4):
            picture = picture.rotate(180)
        elif orientation in (6, 7):
            picture = picture.rotate(270, expand=True)
        elif orientation in (5, 8):
            picture = picture.rotate(90, expand=True)
        return picture
