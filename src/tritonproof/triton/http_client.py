"""Speak KServe's protocol over HTTP, with tensors as bytes or as JSON.

tritonclient's HTTP client runs on gevent and is tied to one thread, so this uses urllib3.
"""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np

from tritonproof.errors import InputError, RequestFailed, TritonproofError
from tritonproof.triton import client
from tritonproof.triton.client import Json, Request, Response
from tritonproof.triton.endpoint import Endpoint
from tritonproof.triton.http import MAX_CONNECTIONS, Http, events
from tritonproof.triton.wire import WireTensor, pack, pack_values, unpack, unpack_values

_HEADER_LENGTH = "Inference-Header-Content-Length"


class HttpClient:
    """Implements `Client` over a pool of HTTP connections."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint = endpoint
        self._http = Http(endpoint, timeout)
        self._threads = ThreadPoolExecutor(MAX_CONNECTIONS)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._http.close()

    def server_metadata(self) -> Json:
        return self._exchange("", RequestFailed)[0]

    def model_metadata(self, model: str, version: str) -> Json:
        return self._exchange(_model_path(model, version), RequestFailed)[0]

    def model_config(self, model: str, version: str) -> Json:
        return self._exchange(_model_path(model, version) + "/config", RequestFailed)[0]

    def model_statistics(self, model: str) -> list[Json]:
        return self._exchange(_model_path(model, "") + "/stats", RequestFailed)[0]["model_stats"]

    def submit(self, request: Request) -> Callable[[], Response]:
        return self._threads.submit(self.infer, request).result

    def infer(self, request: Request) -> Response:
        path = _model_path(request.model, request.version) + "/infer"
        parts = _json_parts(request) if request.as_json else _binary_parts(request)
        reply, data = self._exchange(path, client.inference_error, parts, request.as_json)
        outputs = []
        start = 0
        for output in reply.get("outputs", []):
            name, datatype, shape = output["name"], output["datatype"], tuple(output["shape"])
            if "data" in output:
                outputs.append(pack_values(name, datatype, shape, output["data"]))
                continue
            end = start + output.get("parameters", {}).get("binary_data_size", 0)
            outputs.append(WireTensor(name, datatype, shape, data[start:end]))
            start = end
        return Response(reply.get("id") or "", reply.get("model_version") or "", tuple(outputs))

    def stream(self, request: Request) -> Iterator[Response]:
        body = {tensor.name: unpack(tensor).ravel().tolist() for tensor in request.inputs}
        path = (
            f"{self.endpoint.path}/v2{_model_path(request.model, request.version)}/generate_stream"
        )
        with self._http.open(path, json.dumps(body).encode(), {}) as reply:
            for event in (
                events(reply)
                if reply.status == 200
                else [{"error": reply.read().decode(errors="replace")}]
            ):
                if "error" in event:
                    raise client.inference_error(self.endpoint.redact(str(event["error"])))
                texts = {
                    name: text for name, text in event.items() if not name.startswith("model_")
                }
                outputs = tuple(pack(name, np.array([[text]])) for name, text in texts.items())
                # This endpoint has no request ids, but each request has a connection to itself.
                yield Response(request.id, event.get("model_version", ""), outputs)

    def _exchange(
        self,
        path: str,
        make_error: Callable[[str], TritonproofError],
        parts: list[bytes] | None = None,
        is_json: bool = False,
    ) -> tuple[Json, bytes]:
        """Make one request, and return the JSON part of the reply and the bytes after it."""
        headers = {}
        if is_json:
            headers["Content-Type"] = "application/json"
        elif parts:
            headers[_HEADER_LENGTH] = str(len(parts[0]))
        sent = b"".join(parts) if parts else None
        with self._http.open(f"{self.endpoint.path}/v2{path}", sent, headers) as reply:
            data = reply.read()
        try:
            length = int(reply.headers.get(_HEADER_LENGTH, len(data)))
            body = dict(json.loads(data[:length]))
            if reply.status != 200:
                # A server that is built on FastAPI says "detail" of a path that it lacks.
                reason = body["error"] if "error" in body else body["detail"]
                raise make_error(self.endpoint.redact(str(reason).strip()))
        except (ValueError, TypeError, KeyError):
            if parts is None and reply.status == 404:
                raise make_error("HTTP 404") from None
            if is_json and reply.status == 500:
                # Such a server may let a model's exception out as plain text.
                last_line = data.decode(errors="replace").strip().rpartition("\n")[2]
                raise make_error(self.endpoint.redact(f"HTTP 500: {last_line:.300}")) from None
            reason = f"HTTP {reply.status} with a body that is not Triton's"
            raise client.unreachable(self.endpoint, reason) from None
        return body, data[length:]


def _binary_parts(request: Request) -> list[bytes]:
    inputs = [
        _described(tensor) | {"parameters": {"binary_data_size": len(tensor.content)}}
        for tensor in request.inputs
    ]
    header: Json = {
        "id": request.id,
        "inputs": inputs,
        "parameters": {"binary_data_output": True} | request.parameters,
    }
    if request.classify:
        name, count = request.classify
        parameters = {"classification": count, "binary_data": True}
        header["outputs"] = [{"name": name, "parameters": parameters}]
    return [json.dumps(header).encode(), *(tensor.content for tensor in request.inputs)]


def _json_parts(request: Request) -> list[bytes]:
    inputs = [
        _described(tensor) | {"data": unpack_values(tensor.content, tensor.datatype).tolist()}
        for tensor in request.inputs
    ]
    more = {"parameters": request.parameters} if request.parameters else {}
    try:
        return [json.dumps({"id": request.id, "inputs": inputs, **more}).encode()]
    except TypeError:
        raise InputError(
            "Over HTTP this server takes only JSON, which cannot carry a file's bytes. "
            "Give its grpc:// URL."
        ) from None


def _described(tensor: WireTensor) -> Json:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}


def _model_path(model: str, version: str) -> str:
    return f"/models/{quote(model, safe='')}" + (f"/versions/{version}" if version else "")
