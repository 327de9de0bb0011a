"""Gives access to a running server that speaks OpenAI's completions protocol."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from tritonproof.errors import InputError
from tritonproof.runners.generation import GenerationDefaults, Generator
from tritonproof.runners.openai import OpenAiGenerator
from tritonproof.serving.server import Server
from tritonproof.spec import ServerSpec
from tritonproof.triton.client import Client
from tritonproof.triton.endpoint import parse_url
from tritonproof.triton.http import Http


class OpenAiServer(Server):
    """An engine that can only generate text."""

    def __init__(self, http: Http) -> None:
        self._http = http
        self.notes = []

    @property
    def client(self) -> Client:  # type: ignore[override]
        raise InputError(
            "--protocol openai is for models that generate text. Check --reference and --task."
        )

    @property
    def url(self) -> str:
        return self._http.endpoint.url

    def generator(
        self, name: str, version: int | None, defaults: GenerationDefaults
    ) -> tuple[Generator, dict[str, Any], int | None]:
        generator = OpenAiGenerator(self._http, name, defaults)
        return generator, {"launcher": "remote", "url": self.url, "protocol": "openai"}, None


@contextmanager
def attach(url: str, spec: ServerSpec) -> Iterator[Server]:
    """Open a connection to an OpenAI-compatible engine."""
    endpoint = parse_url(url, spec.model_copy(update={"protocol": "http"}))
    if endpoint.protocol != "http":
        raise InputError("--protocol openai needs an http:// or https:// URL.")
    with closing(Http(endpoint, spec.request_timeout)) as http:
        yield OpenAiServer(http)
