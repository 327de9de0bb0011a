"""What every engine that generates text has in common: prompts, answers and features."""

import operator
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Protocol

from tritonproof.core.chat import Chat, Turn
from tritonproof.decoding.settings import Facts, Settings
from tritonproof.errors import InputError


@dataclass(frozen=True, repr=False)
class Sound:
    """An audio file as a prompt. It is kept in Base64, so that a saved case can hold it as JSON."""

    base64: str

    def __repr__(self) -> str:
        return f"an audio file of {len(self.content):,} bytes"

    @classmethod
    def of(cls, content: bytes) -> "Sound":
        """Wrap the bytes of a file."""
        return cls(b64encode(content).decode())

    @property
    def content(self) -> bytes:
        return b64decode(self.base64)


# A prompt is text, token ids, a sound or a chat.
Prompt = str | tuple[int, ...] | Sound | Chat
# For each position, the logprobs of some tokens by id.
Steps = list[dict[int, float]]

# A token this unlikely is masked. Whether by -1e9, -9999 or -inf makes no difference to any text.
LEAST_LOGPROB = -200.0
# No probe asks for the logprobs of more tokens at a position.
MOST_LOGPROBS = 20
# For a request that only finds out what an engine takes.
TRIAL_SETTINGS = Settings(max_new_tokens=1)

_IGNORED_CHARACTERS = dict.fromkeys(map(ord, "\ufffd\0"))


def step_of(logprobs: Iterable[tuple[int, float]]) -> dict[int, float]:
    """Return one position's logprobs by token id, with every masked token at one value."""
    return {token: max(float(logprob), LEAST_LOGPROB) for token, logprob in logprobs}


def comparable(text: str) -> str:
    """Return the text without half characters and NULs, which engines each treat differently."""
    return text.translate(_IGNORED_CHARACTERS)


def is_same_text(served: str, own: str) -> bool:
    """Say whether a served text is the reference's. Only a broken character may be a mark."""
    return comparable(served) == comparable(own) and ("\ufffd" in own or "\ufffd" not in served)


def cut_at_stop(text: str, stops: Sequence[str]) -> str | None:
    """Return the text before the first stop string, or None if there is none in it."""
    first = re.search("|".join(map(re.escape, stops)), text) if stops else None
    return text[: first.start()] if first else None


def shared_start(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Return the length of the prefix that two sequences have in common."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, one, other)))


@dataclass(frozen=True)
class Generation:
    """The answer to one prompt. What an engine does not return is None."""

    text: str
    tokens: list[int] | None = None
    prompt_ids: list[int] | None = None
    prompt_count: int | None = None
    logprobs: Steps | None = None
    # These start at the prompt's second token.
    prompt_logprobs: Steps | None = None
    # Whether every one of the best tokens could be told by its id.
    whole_lists: bool = True
    token_count: int | None = None
    # The seconds from the request to each piece of the answer.
    arrivals: Sequence[float] = field(default=(), compare=False)
    # The logprob of each generated token, from an engine that does not say which tokens they were.
    chosen_logprobs: list[float] | None = None
    # In OpenAI's words.
    finish_reason: str | None = None
    # Set by a chat endpoint, whose `text` is the message's content.
    turn: Turn | None = None

    def __str__(self) -> str:
        return self.text

    @classmethod
    def of(
        cls, text: str, details: Mapping[str, Any], arrivals: Sequence[float] = ()
    ) -> "Generation":
        """Build a generation from the details that our own decode loop reports."""

        def steps(key: str) -> Steps | None:
            return details[key] and list(map(step_of, details[key]))

        return cls(
            text,
            tokens=details["token_ids"],
            prompt_ids=details["prompt_token_ids"],
            prompt_count=details["prompt_token_ids"] and len(details["prompt_token_ids"]),
            logprobs=steps("logprobs"),
            prompt_logprobs=steps("prompt_logprobs"),
            token_count=len(details["token_ids"]),
            arrivals=arrivals,
        )

    def steps_along(self, tokens: Sequence[int]) -> Steps:
        """Return the logprobs of the first steps, given that these were the tokens chosen there."""
        chosen = zip(tokens, self.chosen_logprobs or (), strict=False)
        return (self.logprobs or [step_of([pair]) for pair in chosen])[: len(tokens)]


@dataclass(frozen=True)
class EngineFeatures:
    """What an engine can be asked for beyond continuing a text, and where it has its own ways."""

    # It takes a prompt as token ids.
    token_prompts: bool = False
    # It decodes exactly the `forced_token_ids`, so that they can be scored.
    forced_tokens: bool = False
    # It always gives the logprobs that were asked for, so that missing ones are a fault.
    promises_logprobs: bool = False
    # Each row of a request has its own stream of randomness, which a seed repeats exactly.
    exact_seeds: bool = False
    # Its logprobs are always the model's own, from before any penalty or temperature.
    raw_logprobs: bool = False
    # It holds all of the model's context. Any other engine may have been given a shorter one.
    whole_context: bool = False
    # The most tokens that it holds, prompt included, if it is known to have a limit of its own.
    context: int | None = None
    # How many of the best tokens it lists at a position, at most.
    most_logprobs: int = MOST_LOGPROBS
    # The fields of `Settings` that it cannot be told.
    lacks: frozenset[str] = frozenset()
    # False for a script that has settings of its own, and may trim the space around its text.
    takes_settings: bool = True
    # Its repetition penalty falls on the prompt's tokens too, as in transformers.
    penalises_prompt: bool = True
    # What someone has added to the engine's own signature.
    unknown_inputs: tuple[str, ...] = ()
    unknown_outputs: tuple[str, ...] = ()
    # It takes messages, and applies a template of its own.
    chat: bool = False
    # It takes nothing else, so a text is sent as a user's message.
    only_chat: bool = False
    # It says why an answer ended, and how many tokens it used, in a stream too.
    finish_reasons: bool = False

    def sendable(self, prompt: Prompt) -> Prompt:
        """Return a chat as its finished prompt, if the engine takes no messages."""
        if self.chat or not isinstance(prompt, Chat):
            return prompt
        return prompt.ids if self.token_prompts else prompt.text


DECODE_LOOP_FEATURES = EngineFeatures(
    token_prompts=True,
    forced_tokens=True,
    promises_logprobs=True,
    exact_seeds=True,
    raw_logprobs=True,
    whole_context=True,
)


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
    facts: Facts
    # Whether the model has a chat template, to which an engine's can be held.
    chat: bool = False

    @property
    def stating_all(self) -> "GenerationDefaults":
        """The same defaults, with no setting left to the server."""
        return replace(self, stated=frozenset(vars(self.settings)))


class Generator(Protocol):
    """Anything that can continue prompts: an engine behind a server, or graphs in process."""

    @property
    def features(self) -> EngineFeatures: ...

    def generate(self, prompts: Sequence[Prompt], settings: Settings) -> list[Generation]:
        """Return a generation for each prompt, or raise RequestFailed. Threads may share it."""


@dataclass(frozen=True)
class GenerationRequest:
    """Prompts that go in one request, and the settings that they share."""

    prompts: tuple[Prompt, ...]
    settings: Settings
    # True for a request that no right engine can answer.
    must_fail: bool = False


@dataclass(frozen=True)
class DecodingRules:
    """What a reference is told for one request. The rest it takes from the model's own config."""

    # Only the model's sizes are read from these.
    facts: Facts
    settings: Settings
    # Those of the settings that are laid over the model's generation config.
    stated: tuple[str, ...]
    # How many tokens at the start of the sequence the repetition penalty passes over.
    unpenalised: int = 0
    # Whether logprobs are taken after the penalties, as some engines report them.
    penalised_logprobs: bool = False
    # Tokens that the answer must start with.
    begun: tuple[int, ...] = ()


class ContextExceeded(InputError):
    """A prompt does not fit in the context that the engine was started with."""

    def __init__(self, name: str, limit: int) -> None:
        super().__init__(
            f"'{name}' holds only {limit} tokens, and a prompt with its answer needs more. Use "
            "shorter data, lower 'task_options.max_new_tokens', or raise the engine's limit."
        )
        self.limit = limit
