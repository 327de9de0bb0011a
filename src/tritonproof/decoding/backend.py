"""Serve the engine as a decoupled model of Triton's Python backend."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .engine import Engine, Row
from .settings import DEFAULTS_PARAMETER, BadRequest, Settings


@dataclass
class _Reply:
    sender: Any
    rows: list[Row]
    open_rows: int

    def send(self, row: Row, text: str) -> None:
        details = {"index": row.place, **(row.details() if row.finish_reason else {})}
        outputs = {"text_output": text, "details": json.dumps(details)}
        tensors = [triton.Tensor(n, np.array([[t.encode()]], object)) for n, t in outputs.items()]
        self.open_rows -= bool(row.finish_reason)
        flags = 0 if self.open_rows else triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        self.sender.send(triton.InferenceResponse(tensors), flags)

    def fail(self, message: str) -> None:
        self.open_rows = 0
        response = triton.InferenceResponse(error=triton.TritonError(message))
        self.sender.send(response, triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class TritonPythonModel:
    """The model that Triton loads. It decodes the rows of all merged requests together."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Open the version's graphs with the settings in the config's parameters."""
        config = json.loads(arguments["model_config"])
        given = {key: item["string_value"] for key, item in config["parameters"].items()}
        self._defaults = Settings().changed(json.loads(given.get(DEFAULTS_PARAMETER, "{}")))
        self._engine = Engine(
            Path(__file__).parents[1],
            given.get("devices", "cpu").split(","),
            int(given.get("intra_op_thread_count", 0)),
            tf32=given.get("use_tf32") == "1",
        )

    def execute(self, requests: list[Any]) -> None:
        """Answer each request on its own stream. A bad request fails alone."""
        replies: dict[Row, _Reply] = {}
        for request in requests:
            reply = _Reply(request.get_response_sender(), [], 0)
            try:
                reply.rows = self._rows(request)
            except (ValueError, RecursionError) as error:
                reply.fail(f"bad request: {error}")
            # Whatever leaves here fails the whole batch, and a tokenizer's panic is no Exception.
            except BaseException as error:
                reply.fail(f"{type(error).__name__}: {error}")
            reply.open_rows = len(reply.rows)
            replies |= dict.fromkeys(reply.rows, reply)
        sent = dict.fromkeys(replies, 0)
        for row in self._engine.run(list(replies)):
            reply = replies[row]
            if reply.open_rows and row.finish_reason == "error":
                reply.fail(row.text)
            elif reply.open_rows and (row.finish_reason or row.settings.stream):
                text = row.settled_text[sent[row] :]
                sent[row] += len(text)
                reply.send(row, text)

    def _rows(self, request: Any) -> list[Row]:
        tensors = {each.name(): each.as_numpy().ravel().tolist() for each in request.inputs()}
        texts = tensors.get("text_input") or tensors["audio"]
        rows = list[Row]()
        for text, raw in zip(
            texts, tensors.get("sampling_parameters", [b"{}"] * len(texts)), strict=True
        ):
            changes = json.loads(raw or "{}")
            if not isinstance(changes, dict):
                raise BadRequest("sampling_parameters must be a JSON object")
            prompt = text if "audio" in tensors else changes.pop("prompt_token_ids", text.decode())
            rows.append(self._engine.accept(prompt, self._defaults.changed(changes), len(rows)))
        return rows
