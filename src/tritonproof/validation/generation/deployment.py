"""Sends requests to an engine that generates text."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tritonproof.decoding.settings import Settings
from tritonproof.errors import QueueFull, RequestFailed, ServerError
from tritonproof.runners.generation import Generation, GenerationDefaults, Generator, Prompt
from tritonproof.serving.server import Server
from tritonproof.triton.http import RETRY_PAUSES
from tritonproof.validation.deployment import Round


@dataclass(frozen=True)
class GenerationRequest:
    """Prompts that go in one request, and the settings that they share."""

    prompts: tuple[Prompt, ...]
    settings: Settings
    # True for a request that no right engine can answer.
    must_fail: bool = False


Outcome = list[Generation] | RequestFailed


@dataclass(frozen=True)
class GenerationDeployment:
    """A generator behind a server, or one that runs a version's files in process."""

    generator: Generator
    description: Mapping[str, Any] = field(default_factory=dict)
    version: int | None = None

    @classmethod
    def on(
        cls, server: Server, name: str, version: int | None, defaults: GenerationDefaults
    ) -> "GenerationDeployment":
        """Connect to a generating model that the server has loaded."""
        return cls(*server.generator(name, version, defaults))

    def send(self, round: Round) -> list[Outcome]:
        with ThreadPoolExecutor(len(round.requests) if round.concurrent else 1) as threads:
            return list(threads.map(self.ask, round.requests))

    def ask(self, request: GenerationRequest) -> Outcome:
        """Return a generation for each prompt, or the error that the engine answered with."""
        pauses = iter(RETRY_PAUSES)
        while True:
            try:
                return self.generator.generate(request.prompts, request.settings)
            except QueueFull as error:
                if (pause := next(pauses, None)) is None:
                    reason = f"The server is too busy to validate: {error}. Try later."
                    raise ServerError(reason) from error
                time.sleep(pause)
            except RequestFailed as error:
                return error

    def generate(self, prompts: Sequence[Prompt], settings: Settings) -> list[Generation]:
        """Return a generation for each prompt, or raise the error that the engine answered with."""
        outcome = self.ask(GenerationRequest(tuple(prompts), settings))
        if isinstance(outcome, RequestFailed):
            raise outcome
        return outcome
