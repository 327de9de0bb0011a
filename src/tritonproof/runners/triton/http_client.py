"""Triton over HTTP, with binary tensors.

tritonclient's HTTP client runs on gevent and is tied to one thread, so this uses urllib3.
"""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import urllib3

from tritonproof.errors import RequestFailed, TritonproofError
from tritonproof.runners.triton import client
from tritonproof.runners.triton.client import Json, Request, Response
from tritonproof.runners.triton.endpoint import Endpoint
from tritonproof.runners.triton.wire import WireTensor

_HEADER_LENGTH = "Inference-Header-Content-Length"
_MAX_CONNECTIONS = 1024


class HttpClient:
    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint = endpoint
        self._timeout = timeout
        files = {
            "ca_certs": endpoint.ca,
            "cert_file": endpoint.certificate,
            "key_file": endpoint.key,
        }
        tls = {name: str(file) for name, file in files.items() if file}
        self._pool = urllib3.connection_from_url(
            endpoint.url, maxsize=_MAX_CONNECTIONS, retries=False, timeout=timeout, **tls
        )
        self._threads = ThreadPoolExecutor(_MAX_CONNECTIONS)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.close()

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
        inputs = [
            {
                "name": tensor.name,
                "datatype": tensor.datatype,
                "shape": tensor.shape,
                "parameters": {"binary_data_size": len(tensor.content)},
            }
            for tensor in request.inputs
        ]
        header = {"id": request.id, "inputs": inputs, "parameters": {"binary_data_output": True}}
        parts = [json.dumps(header).encode(), *(tensor.content for tensor in request.inputs)]
        path = _model_path(request.model, request.version) + "/infer"
        reply, data = self._exchange(path, client.inference_error, parts)
        outputs, start = [], 0
        for output in reply.get("outputs", []):
            end = start + output.get("parameters", {}).get("binary_data_size", 0)
            shape = tuple(output["shape"])
            outputs.append(WireTensor(output["name"], output["datatype"], shape, data[start:end]))
            start = end
        return Response(reply.get("id", ""), reply.get("model_version", ""), tuple(outputs))

    def _exchange(
        self,
        path: str,
        answered: Callable[[str], TritonproofError],
        parts: list[bytes] | None = None,
    ) -> tuple[Json, bytes]:
        """The JSON part of the reply, and the bytes after it."""
        headers = self.endpoint.headers | ({_HEADER_LENGTH: str(len(parts[0]))} if parts else {})
        try:
            reply = self._pool.urlopen(
                "POST" if parts else "GET",
                f"{self.endpoint.path}/v2{path}",
                b"".join(parts) if parts else None,
                headers,
                redirect=False,
            )
        except urllib3.exceptions.ReadTimeoutError:
            raise client.timed_out(self.endpoint, self._timeout) from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise client.unreachable(self.endpoint, str(error)) from None
        if reply.status in (401, 403):
            raise client.refused(self.endpoint, f"HTTP {reply.status}")
        try:
            length = int(reply.headers.get(_HEADER_LENGTH, len(reply.data)))
            body = dict(json.loads(reply.data[:length]))
            if reply.status != 200:
                raise answered(self.endpoint.redact(str(body["error"]).strip()))
        except (ValueError, TypeError, KeyError):
            reason = f"HTTP {reply.status} with a body that is not Triton's"
            raise client.unreachable(self.endpoint, reason) from None
        return body, reply.data[length:]


def _model_path(model: str, version: str) -> str:
    return f"/models/{quote(model, safe='')}" + (f"/versions/{version}" if version else "")
