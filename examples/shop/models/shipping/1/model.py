"""Price a parcel."""

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        kilograms = triton.get_input_tensor_by_name(request, "kilograms").as_numpy()
        kilometres = triton.get_input_tensor_by_name(request, "kilometres").as_numpy()
        price = 3 + 0.8 * kilograms + 0.01 * kilometres
        return triton.InferenceResponse([triton.Tensor("price", price.astype(np.float32))])
