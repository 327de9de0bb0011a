"""Gives access to a running server that speaks OpenAI's completions protocol."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from tritonproof.errors import InputError
from tritonproof.serving.server import Server
from tritonproof.spec import ServerSpec
from tritonproof.triton.endpoint import parse_url
from tritonproof.triton.http import Http


class OpenAiServer(Server):
    """An engine that can only generate text."""

    def __init__(self, http: Http) -> None:
        super().__init__()
        self.http = http

    @property
    def url(self) -> str:
        return self.http.endpoint.url


@contextmanager
def attach(url: str, spec: ServerSpec) -> Iterator[Server]:
    """Open a connection to an OpenAI-compatible engine."""
    endpoint = parse_url(url, spec.model_copy(update={"protocol": "http"}))
    if endpoint.protocol != "http":
        raise InputError("--protocol openai needs an http:// or https:// URL.")
    with closing(Http(endpoint, spec.request_timeout)) as http:
        yield OpenAiServer(http)
