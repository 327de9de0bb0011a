"""What the clients of other projects' engines share: trial requests, limits and outages."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tritonproof.core.chat import Chat
from tritonproof.core.generation import (
    TRIAL_SETTINGS,
    ContextExceeded,
    EngineFeatures,
    Generation,
    GenerationDefaults,
    Prompt,
    cut_at_stop,
)
from tritonproof.decoding.settings import Settings
from tritonproof.errors import InputError, QueueFull, RequestFailed, ServerError

TRIAL_PROMPT = "Hello there"

_IN_FLIGHT = 4
_PENALTY_PROMPTS = (
    "One, two, three, one, two, three, one, two,",
    "The cat saw the dog, and then the dog saw the",
    "To be or not to be, to see or not to",
)
# The ways in which vLLM, SGLang, TensorRT-LLM and llama.cpp name the limit that a prompt is past.
_STATED_LIMIT = re.compile(
    r"(?:maximum (?:model|input|allowed) length|context (?:length|size)|max_model_len)"
    r"(?: is| of)?[ (=]+(\d+)"
)


class ExternalGenerator(ABC):
    """A client of an engine that is not ours. It takes prompts as text, one in each request."""

    features = EngineFeatures()

    def __init__(self, name: str, defaults: GenerationDefaults) -> None:
        self._name = name
        self._defaults = defaults

    def generate(self, prompts: Sequence[Prompt], settings: Settings) -> list[Generation]:
        with ThreadPoolExecutor(_IN_FLIGHT) as threads:
            return list(threads.map(lambda prompt: self._answer(prompt, settings), prompts))

    @abstractmethod
    def _complete(self, prompt: str, settings: Settings) -> Generation:
        """Send one request, and return its answer or raise RequestFailed."""

    def _answer_chat(self, chat: Chat, settings: Settings) -> Generation:
        return self._complete(chat.text, settings)

    def _try(self, settings: Settings, prompt: str = TRIAL_PROMPT) -> Generation | RequestFailed:
        try:
            return self._complete(prompt, settings)
        except QueueFull as error:
            raise ServerError(f"The server is too busy to validate: {error}. Try later.") from error
        except RequestFailed as error:
            return error

    def _first_answer(self) -> Generation:
        """Return the answer to the simplest request, without which nothing can be validated."""
        made = self._try(TRIAL_SETTINGS)
        if isinstance(made, RequestFailed):
            raise InputError(
                f"'{self._name}' does not continue a short prompt: {made}. "
                "Check the name, the URL and the server's log."
            )
        return made

    def _adopt(self, features: EngineFeatures) -> None:
        """Refuse a generation config that the engine cannot follow, and learn how it penalises."""
        settings = self._defaults.settings
        lacks = features.lacks | {"num_beams", "no_repeat_ngram_size"}
        for key in sorted(lacks):
            if getattr(settings, key) != (plain := getattr(Settings(), key)):
                raise InputError(
                    f"This engine takes no '{key}'. Turn it off with --option {key}={plain}."
                )
        self.features = replace(features, lacks=lacks)
        if settings.repetition_penalty != 1:
            self.features = replace(self.features, penalises_prompt=self._penalises_prompt())

    def _penalises_prompt(self) -> bool:
        """Nothing but the prompt precedes a first token, so only such a penalty can change one."""

        def first_token(prompt: str, penalty: float) -> object:
            made = self._try(replace(TRIAL_SETTINGS, repetition_penalty=penalty), prompt)
            return made if isinstance(made, RequestFailed) else made.text

        # A near-tie may flip one of them by chance.
        return sum(first_token(p, 0.05) != first_token(p, 2.0) for p in _PENALTY_PROMPTS) > 1

    def _answer(self, prompt: Prompt, settings: Settings) -> Generation:
        if not isinstance(prompt, str | Chat):
            raise InputError(
                f"'{self._name}' takes no token ids, which this case holds. "
                "Run `tritonproof validate` on it instead."
            )
        try:
            if isinstance(prompt, Chat):
                made = self._answer_chat(prompt, settings)
            else:
                made = self._complete(self._defaults.facts.prefix + prompt, settings)
        except QueueFull:
            raise
        except RequestFailed as error:
            if limit := _STATED_LIMIT.search(str(error)):
                raise ContextExceeded(self._name, int(limit[1])) from error
            # A dead engine behind a live server fails every request, and with no special status.
            if isinstance(self._try(TRIAL_SETTINGS), RequestFailed):
                raise ServerError(
                    f"'{self._name}' now fails even a request that it answered before: {error}. "
                    "Check the server's log, and run this again."
                ) from error
            raise
        # Some engines leave the stop string in.
        cut = cut_at_stop(made.text, settings.stop)
        return made if cut is None else replace(made, text=cut)
