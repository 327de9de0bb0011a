"""Turn reviews into token ids."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton
from tokenizers import Tokenizer

# This is the planted bug. The model takes 512 tokens, so a long review loses its end.
MAX_TOKENS = 96


class TritonPythonModel:
    def initialize(self, arguments):
        self.tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))
        self.tokenizer.enable_truncation(MAX_TOKENS)
        self.tokenizer.enable_padding()

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        reviews = triton.get_input_tensor_by_name(request, "review").as_numpy()
        rows = self.tokenizer.encode_batch([review.decode() for review in reviews[:, 0]])
        ids = np.array([row.ids for row in rows], np.int64)
        mask = np.array([row.attention_mask for row in rows], np.int64)
        return triton.InferenceResponse([triton.Tensor("ids", ids), triton.Tensor("mask", mask)])
