"""Turn logits into a label and its probability."""

import numpy as np
import triton_python_backend_utils as triton

LABELS = np.array([b"NEGATIVE", b"POSITIVE"], object)


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        logits = triton.get_input_tensor_by_name(request, "logits").as_numpy()
        mood = LABELS[logits.argmax(axis=1, keepdims=True)]
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        confidence = 1 / powers.sum(axis=1, keepdims=True)
        return triton.InferenceResponse(
            [triton.Tensor("mood", mood), triton.Tensor("confidence", confidence)]
        )
