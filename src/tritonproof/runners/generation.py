"""The second kind of runner: from prompts to generations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tritonproof.decoding.settings import BadRequest, Settings
from tritonproof.errors import LoadRefused, RequestFailed, first_line

# Text, or token ids.
Prompt = str | tuple[int, ...]
# For each position, the logprobs of some tokens by id.
Steps = list[dict[int, float]]


@dataclass(frozen=True)
class Generation:
    """What an engine does not return is None."""

    text: str
    tokens: list[int] | None = None
    prompt_ids: list[int] | None = None
    prompt_count: int | None = None
    logprobs: Steps | None = None
    # From the prompt's second token on.
    prompt_logprobs: Steps | None = None
    # Whether every one of the best tokens could be told by its id.
    whole_lists: bool = True
    token_count: int | None = None
    # Seconds from the request to each piece of the answer.
    arrivals: Sequence[float] = field(default=(), compare=False)

    def __str__(self) -> str:
        return self.text

    @classmethod
    def of(
        cls, text: str, details: Mapping[str, Any], arrivals: Sequence[float] = ()
    ) -> "Generation":
        """From what our own decode loop reports."""
        steps = (
            details[key] and list(map(dict, details[key]))
            for key in ("logprobs", "prompt_logprobs")
        )
        tokens, prompt = details["token_ids"], details["prompt_token_ids"]
        return cls(
            text, tokens, prompt, len(prompt), next(steps), next(steps), True, len(tokens), arrivals
        )


class Generator(Protocol):
    # Whether it takes every setting, and batches a request's prompts together.
    is_ours: bool

    def generate(self, prompts: Sequence[Prompt], settings: Settings) -> list[Generation]:
        """Safe to call from several threads. Raises RequestFailed."""


class LocalGenerator:
    """A version's graphs in this process, under this release's own decode loop."""

    is_ours = True

    def __init__(self, version: Path) -> None:
        from tritonproof.decoding.engine import Engine

        try:
            self._engine = Engine(version)
        except Exception as error:  # Neither library's errors share a base class.
            raise LoadRefused(first_line(error)) from error

    def generate(self, prompts: Sequence[Prompt], settings: Settings) -> list[Generation]:
        try:
            rows = [self._engine.accept(prompt, settings, n) for n, prompt in enumerate(prompts)]
        except BadRequest as error:
            raise RequestFailed(str(error)) from error
        for row in self._engine.run(rows):
            if row.finish_reason == "error":
                raise RequestFailed(row.text)
        return [Generation.of(row.text, row.details()) for row in rows]
