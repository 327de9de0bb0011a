"""Give the words of the passage that the start and end logits score highest."""

import numpy as np
from step import ScriptStep, as_bytes, texts_in

LONGEST_ANSWER = 30


class TritonPythonModel(ScriptStep):
    def answer(self, second, offsets, starts, ends):
        [passage] = texts_in(second)
        inside = offsets[..., 0] >= 0
        if not inside.any():
            return {"reply": as_bytes([""])}
        places = np.arange(starts.shape[1])
        extra = places - places[:, None]
        allowed = inside[:, :, None] & inside[:, None] & (extra >= 0) & (extra < LONGEST_ANSWER)
        scores = np.where(allowed, starts[:, :, None] + ends[:, None], -np.inf)
        window, first, last = np.unravel_index(scores.argmax(), scores.shape)
        return {"reply": as_bytes([passage[offsets[window, first, 0] : offsets[window, last, 1]]])}
