"""What a validation needs of a task that generates text, and the prompts that it is probed with."""

import copy
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from tritonproof.core.check_names import CheckName
from tritonproof.core.generation import (
    EngineFeatures,
    GenerationDefaults,
    GenerationRequest,
    Prompt,
)
from tritonproof.decoding.settings import Facts, Settings
from tritonproof.tasks.base import Task
from tritonproof.tasks.codec import Random
from tritonproof.tasks.generation.chat_template import ChatTemplate
from tritonproof.tasks.sample_text import random_text
from tritonproof.tensors import Arrays

_SWEEP_LENGTH = 128
# Some engines keep a few tokens of their context for themselves.
_RESERVED = 8


@dataclass(frozen=True)
class Probing:
    """How far the checks of a generating model go, as its `task_options` say."""

    top_logprobs: int
    min_rouge_l: float | None
    long_prompt_tokens: int
    # Unless the user set that length, probes may go further to pass one of the thresholds.
    length_is_set: bool
    probed_token_ids: int
    # The lengths at which the model's config changes how it computes.
    thresholds: Sequence[int]


class PromptTask(Task):
    """A task that turns a prompt into text under one generation config."""

    modality = "generation"
    raw_inputs: tuple[str, ...] = ("text",)
    # The kind of prompt that it takes.
    prompts: ClassVar[type["PromptSpace"]]
    # Set where quality is judged in another way than by the texts: how many of those are compared.
    most_compared: ClassVar[int | None] = None

    facts: Facts
    settings: Settings
    # Those that the task and the user set. Anything else a server must get right by itself.
    stated: Mapping[str, Any]
    probing: Probing
    # A tokenizer of transformers.
    tokenizer: Any
    chat_template: ChatTemplate | None = None
    # True in the copy that `for_engine` makes for an engine that takes only messages.
    texts_are_messages = False

    def for_engine(self, features: EngineFeatures) -> "PromptTask":
        """Return the task as that engine is asked it."""
        if not features.only_chat:
            return self
        chatting = copy.copy(self)
        chatting.texts_are_messages = True
        return chatting

    @abstractmethod
    def encode(self, prompt: Prompt) -> list[int]:
        """Return the token ids that the model is given for a prompt, or what stands for them."""

    @abstractmethod
    def source_inputs(self, prompt: Sequence[int]) -> Arrays:
        """Return the model's inputs for what `encode` gave, as a batch of one."""

    @abstractmethod
    def text_of(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """Return the text that these tokens add after the prompt."""

    @abstractmethod
    def ends_on_stop_string(self, prompt: Sequence[int], tokens: Sequence[int]) -> bool:
        """Say whether the last token completes one of the stop strings in the model's config."""

    @property
    @abstractmethod
    def defaults(self) -> GenerationDefaults:
        """What a client must know of this model to ask an engine for text."""

    @property
    @abstractmethod
    def decoding_key(self) -> str:
        """A hash of the tokenizer and the generation config, for cache keys."""

    @property
    @abstractmethod
    def longest_prompt(self) -> int:
        """The length of the longest prompt that leaves room for a whole answer."""

    @property
    def greedy(self) -> Settings:
        """The generation config with sampling turned off, under which texts can be compared."""
        return replace(self.settings, temperature=0.0)


class PromptSpace(ABC):
    """Seeded prompts of one kind, within what an engine takes. A new kind is one subclass."""

    # What a report calls one prompt, and the unit of its length.
    noun: ClassVar[str]
    unit: ClassVar[str]
    # Whether a prompt becomes token ids, which an engine may report and score.
    has_token_ids: ClassVar[bool]

    def __init__(self, task: PromptTask, features: EngineFeatures, random: Random) -> None:
        self.task = task
        self.features = features
        self.random = random
        # The most tokens that this engine's decoder holds.
        self.context = task.facts.context
        if not features.whole_context:
            self.context = min(features.context or self.context, self.context) - _RESERVED

    @property
    def room(self) -> int:
        """The length of the longest prompt that this engine can answer in full."""
        return self.task.longest_prompt

    @abstractmethod
    def prompt(self, length: int) -> Prompt:
        """Return a random prompt of about that many tokens, within the room."""

    @abstractmethod
    def alike(self) -> tuple[Prompt, Prompt]:
        """Return two prompts that start alike."""

    @abstractmethod
    def too_long(self) -> Prompt:
        """Return a prompt that no right engine can answer."""

    @abstractmethod
    def carrying(self, ids: list[int], settings: Settings) -> list[GenerationRequest]:
        """Return requests that put all these token ids through the model."""

    def filler(self, length: int) -> Prompt:
        """Return a prompt of about that many tokens, whether or not an answer has room."""
        return self.prompt(length)

    def own_probes(self) -> Mapping[CheckName, tuple[str, list[Prompt]]]:
        """Return the probes that only this kind has, by check, with a few words on them."""
        return {}

    def ids(self, count: int) -> tuple[int, ...]:
        """Return random token ids from the whole vocabulary."""
        return tuple(self.random.integers(self.task.facts.vocabulary, size=count).tolist())


class TextPrompts(PromptSpace):
    """Draws prompts as token ids, or as text for an engine that takes no ids."""

    noun = "prompt"
    unit = "tokens"
    has_token_ids = True

    @property
    def room(self) -> int:
        answer = 0 if self.task.facts.has_encoder else self.task.settings.max_new_tokens
        return min(self.task.longest_prompt, self.context - answer)

    def prompt(self, length: int) -> tuple[int, ...] | str:
        length = min(length, self.room)
        return self.ids(length) if self.features.token_prompts else self.filler(length)

    def filler(self, length: int) -> str:
        length = min(length, self.context)
        text = random_text(length, self.random)

        def size(end: int) -> int:
            return len(self.task.encode(text[:end]))

        end = bisect_left(range(len(text)), length, lo=1, key=size)
        while end > 1 and size(end) > length:
            end -= 1
        return text[:end]

    def alike(self) -> tuple[Prompt, Prompt]:
        first: Any = self.prompt(12)
        other: Any = self.prompt(12)
        return first, first[:-2] + other[-2:]

    def too_long(self) -> Prompt:
        return (0,) * (self.task.facts.context + 1)

    def carrying(self, ids: list[int], settings: Settings) -> list[GenerationRequest]:
        width = min(_SWEEP_LENGTH, self.room)
        one_token = replace(settings, max_new_tokens=1)
        prompts = (tuple(ids[at : at + width]) for at in range(0, len(ids), width))
        return [GenerationRequest((prompt,), one_token) for prompt in prompts]
