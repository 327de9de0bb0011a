"""A model behind OpenAI's completions protocol."""

from tritonproof.core.deployment import TensorConnection, TextConnection
from tritonproof.core.generation import GenerationDefaults
from tritonproof.deployments.served import ServerDeployment
from tritonproof.errors import InputError
from tritonproof.runners.openai import OpenAiGenerator
from tritonproof.serving.openai import OpenAiServer
from tritonproof.serving.server import Server


class OpenAiDeployment(ServerDeployment):
    """A model of an engine that only generates text."""

    server: OpenAiServer

    @classmethod
    def suits(cls, server: Server) -> bool:
        return isinstance(server, OpenAiServer)

    def connect_tensors(self, most_sequences: int | None = None) -> TensorConnection:
        raise InputError(
            "--protocol openai is for models that generate text. Check --reference and --task."
        )

    def connect_text(self, defaults: GenerationDefaults) -> TextConnection:
        description = {
            "launcher": "remote",
            "url": self.server.url,
            "protocol": "openai",
            "software": "the OpenAI-compatible server",
        }
        return TextConnection(OpenAiGenerator(self.server.http, self.name, defaults), description)
