"""What the scripts in this folder share. Each runs inside Triton, with a copy of this beside it."""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton


class ScriptStep:
    """A Python-backend model whose `answer` goes from named arrays to named arrays."""

    def initialize(self, arguments):
        self.folder = Path(arguments["model_repository"], arguments["model_version"])
        self.settings = json.loads((self.folder / "settings.json").read_text())
        self.outputs = [each["name"] for each in json.loads(arguments["model_config"])["output"]]
        self.load()

    def load(self):
        """Read whatever files the script needs."""

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        try:
            answer = self.answer(**{each.name(): each.as_numpy() for each in request.inputs()})
        except Exception as error:
            return triton.InferenceResponse([], triton.TritonError(repr(error)))
        return triton.InferenceResponse(
            [triton.Tensor(name, np.array(answer[name], order="C")) for name in self.outputs]
        )


def texts_in(array):
    return [each.decode() for each in array.ravel()]


def as_bytes(texts):
    return np.vectorize(str.encode, otypes=[object])(np.array(texts, object))


def softmax(logits):
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)
