"""Fit each picture into the network's square, and say how, so that its boxes can be put back."""

import io

import numpy as np
import triton_python_backend_utils as triton
from PIL import Image, ImageOps

SIDE = 128


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        files = triton.get_input_tensor_by_name(request, "image").as_numpy()
        pixels, placing = zip(*map(fitted, files[:, 0]), strict=True)
        return triton.InferenceResponse(
            [
                triton.Tensor("pixels", np.array(pixels, np.float32) / 255),
                triton.Tensor("placing", np.array(placing, np.float32)),
            ]
        )


def fitted(file):
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
    scale = SIDE / max(picture.size)
    width, height = (max(round(side * scale), 1) for side in picture.size)
    left, top = (SIDE - width) // 2, (SIDE - height) // 2
    square = np.full((SIDE, SIDE, 3), 114)
    resized = picture.resize((width, height), Image.Resampling.BILINEAR)
    square[top : top + height, left : left + width] = resized
    return square.transpose(2, 0, 1), (scale, left, top, *picture.size)
