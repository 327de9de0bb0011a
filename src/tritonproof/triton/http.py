"""HTTP with an endpoint's TLS settings and headers, for whichever protocol runs on it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import urllib3

from tritonproof.triton import client
from tritonproof.triton.endpoint import Endpoint

MAX_CONNECTIONS = 1024


class Http:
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
            endpoint.url, maxsize=MAX_CONNECTIONS, retries=False, timeout=timeout, **tls
        )

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def open(self, path: str, body: bytes | None, headers: Mapping[str, str]) -> Iterator[Any]:
        """The reply, not yet read. `path` starts at the host."""
        try:
            reply = self._pool.urlopen(
                "GET" if body is None else "POST",
                path,
                body,
                self.endpoint.headers | dict(headers),
                redirect=False,
                preload_content=False,
            )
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


def events(reply: Any) -> Iterator[Any]:
    """The JSON of each server-sent event, as it arrives."""
    rest = b""
    while chunk := reply.read1(1 << 16):
        *lines, rest = (rest + chunk).split(b"\n")
        data = (line[5:].strip() for line in lines if line.startswith(b"data:"))
        yield from (json.loads(item) for item in data if item != b"[DONE]")
