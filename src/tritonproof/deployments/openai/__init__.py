"""A model behind OpenAI's protocol."""

from collections.abc import Mapping
from typing import Any

from tritonproof.core.deployment import Purpose, TensorConnection, TextConnection
from tritonproof.core.generation import GenerationDefaults
from tritonproof.deployments.openai.answers import ChatAnswers, PlainAnswers
from tritonproof.deployments.openai.vectors import Embeddings, OpenAiConnection, Reranking
from tritonproof.deployments.served import ServerDeployment
from tritonproof.errors import InputError, RequestFailed
from tritonproof.runners.openai import OpenAiGenerator
from tritonproof.runners.openai_http import NoEndpoint
from tritonproof.serving.openai import OpenAiServer
from tritonproof.serving.server import Server

# In the order in which they are tried, where neither the task nor the URL says.
_ENDPOINTS: Mapping[Purpose, type[OpenAiConnection]] = {
    "embedding": Embeddings,
    "ranking": Reranking,
    "chat": ChatAnswers,
    "completion": PlainAnswers,
}


class OpenAiDeployment(ServerDeployment):
    """A model of an engine that generates, embeds or ranks text."""

    server: OpenAiServer

    @classmethod
    def suits(cls, server: Server) -> bool:
        return isinstance(server, OpenAiServer)

    def connect_tensors(
        self, most_sequences: int | None = None, purpose: Purpose | None = None
    ) -> TensorConnection:
        if purpose == "other":
            raise InputError(
                "--protocol openai is for models that generate, embed or rank text. "
                "Check --reference and --task."
            )
        http = self.server.http
        named = [each for each in _ENDPOINTS.values() if http.named_path == each.path]
        kinds = [_ENDPOINTS[purpose]] if purpose else named or list(_ENDPOINTS.values())
        refusals = []
        for kind in kinds:
            try:
                return kind(http, self.name, self._description)
            except RequestFailed as error:
                refusals.append((isinstance(error, NoEndpoint), f"{kind.path}: {error}"))
        raise InputError(
            f"'{self.name}' does not answer a short text at {min(refusals)[1]}. "
            "Check the name, the URL and how the server was started."
        )

    def connect_text(self, defaults: GenerationDefaults) -> TextConnection:
        generator = OpenAiGenerator(self.server.http, self.name, defaults)
        return TextConnection(generator, self._description)

    @property
    def _description(self) -> Mapping[str, Any]:
        return {
            "launcher": "remote",
            "url": self.server.url,
            "protocol": "openai",
            "software": "the OpenAI-compatible server",
        }
