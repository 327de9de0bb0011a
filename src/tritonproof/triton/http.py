"""Sends HTTP requests with an endpoint's TLS settings and headers, for any protocol on top."""

import json
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from time import sleep
from typing import Any

import urllib3

from tritonproof.core.rounds import RETRY_PAUSES
from tritonproof.errors import QueueFull, RequestFailed
from tritonproof.triton import client
from tritonproof.triton.endpoint import Endpoint

MAX_CONNECTIONS = 1024
# What `events` yields for the line with which OpenAI's protocol ends a stream.
END_OF_STREAM: Mapping[str, Any] = {"done": True}

_BUSY = (429, 503)
_OUTAGE = (*_BUSY, 408, 502, 504)
_LONGEST_RETRY_AFTER = 20


class Http:
    """A pool of connections to one endpoint. Threads may share it."""

    def __init__(self, endpoint: Endpoint, timeout: float, resends: int = 0) -> None:
        """`resends` is for a protocol whose requests change nothing on the server."""
        self.endpoint = endpoint
        self._resends = resends
        self._timeout = timeout
        files = {
            "ca_certs": endpoint.ca,
            "cert_file": endpoint.certificate,
            "key_file": endpoint.key,
            "server_hostname": endpoint.server_name if endpoint.secure else None,
        }
        tls = {name: str(file) for name, file in files.items() if file}
        self._pool = urllib3.connection_from_url(
            endpoint.url, maxsize=MAX_CONNECTIONS, retries=False, timeout=timeout, **tls
        )
        if endpoint.socket:
            self._pool.ConnectionCls = _connection_to(endpoint.socket)

    def close(self) -> None:
        """Close every connection."""
        self._pool.close()

    @contextmanager
    def open(self, path: str, body: bytes | None, headers: Mapping[str, str]) -> Iterator[Any]:
        """Send a request, and yield its reply unread. `path` starts at the host.

        A request that gets 429 or 503 is tried again a few times. An outage raises ServerError, so
        no caller can take it for the model's answer.
        """
        try:
            reply = self._send(path, body, self.endpoint.headers | dict(headers))
            try:
                if reply.status in (401, 403):
                    raise client.refused(self.endpoint, f"HTTP {reply.status}")
                yield reply
                reply.drain_conn()
            except BaseException:
                reply.close()
                raise
            finally:
                reply.release_conn()
        except urllib3.exceptions.ReadTimeoutError:
            raise client.timed_out(self.endpoint, self._timeout) from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise client.unreachable(self.endpoint, str(error)) from None

    def _send(self, path: str, body: bytes | None, headers: Mapping[str, str]) -> Any:
        pauses = iter(RETRY_PAUSES)
        while True:
            reply = self._reply(path, body, headers)
            if reply.status == 500:
                _use_no_more(reply.connection)
            if reply.status not in _OUTAGE:
                return reply
            text = self.endpoint.redact(" ".join(reply.read().decode(errors="replace").split()))
            reply.release_conn()
            reason = f"HTTP {reply.status}: {text:.300}"
            error = client.inference_error(reason)
            pause = next(pauses, None)
            # A benchmark must count what Triton's scheduler sheds, so that is left to the caller.
            if isinstance(error, QueueFull):
                raise error
            if reply.status not in _BUSY or pause is None:
                is_explained = not isinstance(error, RequestFailed)
                raise error if is_explained else client.unreachable(self.endpoint, reason)
            asked = reply.headers.get("retry-after", "")
            sleep(max(pause, min(int(asked), _LONGEST_RETRY_AFTER) if asked.isdecimal() else 0))

    def _reply(self, path: str, body: bytes | None, headers: Mapping[str, str]) -> Any:
        """A server may close an idle connection just as a request is written to it."""
        method = "GET" if body is None else "POST"
        send = partial(
            self._pool.urlopen, method, path, body, headers, redirect=False, preload_content=False
        )
        for _ in range(self._resends):
            with suppress(urllib3.exceptions.ProtocolError):
                return send()
        return send()


def _connection_to(path: Path) -> Any:
    class UnixConnection(urllib3.connection.HTTPConnection):
        def _new_conn(self) -> socket.socket:
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(str(path))
            return connection

    return UnixConnection


def _use_no_more(connection: Any) -> None:
    """Uvicorn hangs up after an exception, unannounced. The reply can still be read after this."""
    if connection and connection.sock:
        connection.sock.close()
        connection.sock = None


def events(reply: Any) -> Iterator[Any]:
    """Yield the JSON of each server-sent event as it arrives."""
    rest = b""
    while chunk := reply.read1(1 << 16):
        *lines, rest = (rest + chunk).split(b"\n")
        data = (line[5:].strip() for line in lines if line.startswith(b"data:"))
        yield from (END_OF_STREAM if item == b"[DONE]" else json.loads(item) for item in data)
