"""Resize decoded pictures of any size, and scale them to between -1 and 1."""

import numpy as np
from PIL import Image
from step import ScriptStep


class TritonPythonModel(ScriptStep):
    def answer(self, frame):
        small = [Image.fromarray(f).resize((32, 32), Image.Resampling.BILINEAR) for f in frame]
        pixels = np.stack(small).astype(np.float32)
        return {"planes": pixels.transpose(0, 3, 1, 2) / 127.5 - 1}
