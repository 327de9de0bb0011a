"""Gives access to a running server that speaks OpenAI's protocol."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from tritonproof.errors import InputError
from tritonproof.runners.openai_http import OpenAiHttp
from tritonproof.serving.server import Server
from tritonproof.spec.servers import ConnectionSpec
from tritonproof.triton.endpoint import parse_url
from tritonproof.triton.http import Http


class OpenAiServer(Server):
    """An engine that generates, embeds or ranks text."""

    def __init__(self, http: OpenAiHttp) -> None:
        super().__init__()
        self.http = http

    @property
    def url(self) -> str:
        return self.http.endpoint.url


@contextmanager
def attach(url: str, spec: ConnectionSpec, flag_prefix: str = "") -> Iterator[Server]:
    """Open a connection to an OpenAI-compatible engine."""
    endpoint = parse_url(url, spec.model_copy(update={"protocol": "http"}), flag_prefix)
    if endpoint.protocol != "http":
        raise InputError("--protocol openai needs an http:// or https:// URL.")
    with closing(Http(endpoint, spec.request_timeout, resends=2)) as http:
        yield OpenAiServer(OpenAiHttp(http))
