"""Serve one script as a model of Triton's Python backend."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .script import FORMAT_VERSION, SETTINGS_FILE


class TritonPythonModel:
    """The model that Triton loads. Its version's settings file says which script it runs."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Build the script from its settings, and note the type of each output."""
        folder = Path(__file__).parents[2]
        stored = json.loads((folder / SETTINGS_FILE).read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{SETTINGS_FILE} is of a later format")
        module, _, name = stored["script"].partition(":")
        kind = getattr(import_module(f".{module}", __package__), name)
        self._script = kind(**stored["settings"])
        self._types = {
            entry["name"]: triton.triton_string_to_numpy(entry["data_type"])
            for entry in json.loads(arguments["model_config"])["output"]
        }

    def execute(self, requests: list[Any]) -> list[Any]:
        """Answer each request. A bad one fails alone."""
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        try:
            made = self._script({each.name(): each.as_numpy() for each in request.inputs()})
            arrays = {name: np.ascontiguousarray(made[name], t) for name, t in self._types.items()}
            return triton.InferenceResponse([triton.Tensor(*item) for item in arrays.items()])
        except ValueError as error:
            refusal = triton.TritonError(f"bad request: {error}", triton.TritonError.INVALID_ARG)
        # Whatever leaves `execute` fails the whole batch, and a tokenizer's panic is no Exception.
        except BaseException as error:
            refusal = triton.TritonError(f"{type(error).__name__}: {error}")
        return triton.InferenceResponse(error=refusal)
