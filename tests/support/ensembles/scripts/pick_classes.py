"""Turn logits into probabilities, and into the best labels with their scores."""

import numpy as np
from step import ScriptStep, as_bytes, softmax


class TritonPythonModel(ScriptStep):
    def answer(self, raw):
        labels = np.array(self.settings["labels"])
        shares = softmax(raw)
        best = np.argsort(-shares, axis=1)[:, : self.settings["top"]]
        return {
            "shares": shares,
            "names": as_bytes(labels[best]),
            "sureness": np.take_along_axis(shares, best, axis=1),
        }
