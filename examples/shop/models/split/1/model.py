"""Count each review's words into hashed buckets."""

import zlib

import numpy as np
import triton_python_backend_utils as triton

# This is the planted bug. The model was trained on whole reviews.
MAX_WORDS = 300


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        reviews = triton.get_input_tensor_by_name(request, "review").as_numpy()[:, 0]
        counts = np.zeros((len(reviews), 64), np.float32)
        for row, review in enumerate(reviews):
            for word in review.decode().lower().split()[:MAX_WORDS]:
                counts[row, zlib.crc32(word.encode()) % 64] += 1
        return triton.InferenceResponse([triton.Tensor("counts", counts)])
