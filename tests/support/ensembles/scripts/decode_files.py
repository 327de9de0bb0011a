"""Decode image files, resize their shorter side, crop their middle and scale them as ImageNet."""

import io

import numpy as np
from PIL import Image, ImageOps
from step import ScriptStep

RESIZED = 40
CROPPED = 32
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


class TritonPythonModel(ScriptStep):
    def answer(self, upload):
        pixels = np.stack([self.prepare(content) for content in upload.ravel()])
        return {"planes": ((pixels / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2)}

    def prepare(self, content):
        picture = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        picture = picture.convert("RGB")
        width, height = (int(RESIZED * side / min(picture.size)) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.BICUBIC)
        left, top = (width - CROPPED) // 2, (height - CROPPED) // 2
        return np.asarray(picture, np.float32)[top : top + CROPPED, left : left + CROPPED]
