"""Average the hidden states of each text's tokens into one vector of unit length."""

import numpy as np
from step import ScriptStep


class TritonPythonModel(ScriptStep):
    def answer(self, states, mask):
        weights = mask[..., None].astype(np.float32)
        pooled = (states * weights).sum(axis=1) / weights.sum(axis=1)
        return {"vec": pooled / np.linalg.norm(pooled, axis=1, keepdims=True)}
