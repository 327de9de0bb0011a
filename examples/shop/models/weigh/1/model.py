"""Score each review from its counts of words."""

import numpy as np
import triton_python_backend_utils as triton

WEIGHTS = np.sin(np.arange(64, dtype=np.float32))


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        counts = triton.get_input_tensor_by_name(request, "counts").as_numpy()
        score = (counts @ WEIGHTS)[:, None] / np.sqrt(1 + counts.sum(axis=1, keepdims=True))
        return triton.InferenceResponse([triton.Tensor("score", score)])
