"""The second kind of runner: from prompts to generations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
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
    """The answer to one prompt. What an engine does not return is None."""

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
        """Build one from the details that our own decode loop reports."""
        steps = (
            details[key] and list(map(dict, details[key]))
            for key in ("logprobs", "prompt_logprobs")
        )
        tokens, prompt = details["token_ids"], details["prompt_token_ids"]
        return cls(
            text, tokens, prompt, len(prompt), next(steps), next(steps), True, len(tokens), arrivals
        )


@dataclass(frozen=True)
class EngineFeatures:
    """What an engine can be asked for, beyond continuing a text."""

    # It takes a prompt as token ids.
    token_prompts: bool = False
    # It decodes exactly the `forced_token_ids`, so that they can be scored.
    forced_tokens: bool = False
    # It always gives the logprobs that were asked for, so that missing ones are a fault.
    promises_logprobs: bool = False
    # Each row of a request has its own stream of randomness, which a seed repeats exactly.
    exact_seeds: bool = False


DECODE_LOOP_FEATURES = EngineFeatures(True, True, True, True)


@dataclass(frozen=True)
class GenerationDefaults:
    """What a client must know of a model to ask an engine for text."""

    # The model's own generation config.
    settings: Settings
    # The settings that every request states. A request leaves out any other that is as in
    # `settings`, so that the server's own defaults are tested.
    stated: frozenset[str]
    # A `tokenizers.Tokenizer`, for engines that name tokens by their text.
    tokenizer: Any

    @property
    def stating_all(self) -> "GenerationDefaults":
        """The same, with no setting left to the server."""
        return replace(self, stated=frozenset(vars(self.settings)))


class Generator(Protocol):
    """Anything that can continue prompts: an engine behind a server, or graphs in process."""

    @property
    def features(self) -> EngineFeatures: ...

    def generate(self, prompts: Sequence[Prompt], settings: Settings) -> list[Generation]:
        """Return a generation for each prompt, or raise RequestFailed. Threads may share it."""


class LocalGenerator:
    """Runs a version's graphs in this process, under this release's own decode loop."""

    features = DECODE_LOOP_FEATURES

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
