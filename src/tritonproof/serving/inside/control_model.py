"""A Python model that loads and unloads the others, on a server whose own API for that is closed.

Anyone may send it a request, and anyone may read one in the backend's shared memory. So a request
holds no secret: it only names an order, which is a file in a folder that one user can write to.
"""

import json
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton


class TritonPythonModel:
    """Carries out each order once. It uses no tensors, so any NumPy will do."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Fail on a backend that is too old to load models."""
        self._load, self._unload = triton.load_model, triton.unload_model
        self._orders = Path(__file__).with_name("orders")
        self._done: set[str] = set()

    def execute(self, requests: list[Any]) -> list[Any]:
        """Answer each request with nothing, or with Triton's reason for a refusal."""
        return [self._answer(request.request_id()) for request in requests]

    def _answer(self, name: str) -> Any:
        pending = {path.name for path in self._orders.iterdir()} - self._done
        if name not in pending:
            return triton.InferenceResponse([], triton.TritonError("there is no such order"))
        self._done.add(name)
        order = json.loads((self._orders / name).read_text())
        try:
            if order["action"] == "load":
                self._load(order["model"], config=order["config"])
            else:
                self._unload(order["model"], unload_dependents=order["with_steps"])
        except triton.TritonModelException as error:
            # The backend puts this model's own name before the reason.
            reason = str(error).split("message: ", 1)[-1]
            return triton.InferenceResponse([], triton.TritonError(reason))
        return triton.InferenceResponse([])
