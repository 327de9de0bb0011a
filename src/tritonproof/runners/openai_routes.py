"""OpenAI's two ways to ask for text, with the optional fields that an engine turns out to take."""

import json
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from tritonproof.core.chat import Chat, ToolCall, Turn, user_turn
from tritonproof.core.generation import (
    MOST_LOGPROBS,
    TRIAL_SETTINGS,
    Generation,
    GenerationDefaults,
    step_of,
)
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed
from tritonproof.runners.external_engine import TRIAL_PROMPT
from tritonproof.runners.openai_http import OpenAiHttp
from tritonproof.runners.openai_logprobs import LogprobReader, Position, own_ids, steps_of
from tritonproof.triton.client import unreachable
from tritonproof.triton.http import END_OF_STREAM, events

Json = dict[str, Any]

# Some engine refuses each of these fields, so each is tried once, with this value.
_OPTIONAL: Json = {
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "top_k": -1,
    "min_p": 0.0,
    "min_tokens": 0,
    "repetition_penalty": 1.0,
    # These are llama.cpp's name for that penalty, and how far it looks back.
    "repeat_penalty": 1.0,
    "repeat_last_n": -1,
}
_SETTING_OF_FIELD = {
    "top_k": "top_k",
    "min_tokens": "min_new_tokens",
    "repetition_penalty": "repetition_penalty",
}
# Only the divergence asks for the first. OpenAI's own limit, which Triton's frontend keeps, is 5.
_LOGPROB_LIMITS = (256, MOST_LOGPROBS, 5, 1)


class Route(ABC):
    """One endpoint that generates. Until `learn` has run, it sends no optional field."""

    path: ClassVar[str]

    def __init__(self, http: OpenAiHttp, model: str, defaults: GenerationDefaults) -> None:
        self._http = http
        self._model = model
        self._defaults = defaults
        self._reader = LogprobReader(defaults)
        self._states_penalty = (
            "repetition_penalty" in defaults.stated or defaults.settings.repetition_penalty != 1
        )
        self._refused = set(_OPTIONAL)
        self._scores_prompts = True
        self.most_logprobs = 0

    @property
    def lacks(self) -> frozenset[str]:
        """The settings that it cannot be told."""
        return frozenset(name for key, name in _SETTING_OF_FIELD.items() if key in self._refused)

    def learn(self) -> None:
        """Find out which fields the endpoint takes."""
        self._refused = {key for key, value in _OPTIONAL.items() if not self._takes({key: value})}
        if not self._takes({"stream": True, "stream_options": {"include_usage": True}}):
            self._refused.add("stream_options")
        taken = (n for n in _LOGPROB_LIMITS if self._takes(self._logprob_fields(n, False)))
        self.most_logprobs = next(taken, 0)
        try:
            made = self.ask(TRIAL_PROMPT, replace(TRIAL_SETTINGS, logprobs=1, prompt_logprobs=True))
        except RequestFailed:
            made = Generation("")
        self._scores_prompts = bool(made.prompt_logprobs)
        self._note_scored(made)

    def ask(self, prompt: str | Chat, settings: Settings) -> Generation:
        """Send one request, and return its answer or raise RequestFailed."""
        return self._post(self._body(prompt, settings))

    @abstractmethod
    def _prompt_fields(self, prompt: str | Chat) -> Json: ...

    @abstractmethod
    def _logprob_fields(self, count: int, of_prompt: bool) -> Json: ...

    @abstractmethod
    def _read(self, answer: Json, body: Json) -> Generation:
        """Read a whole answer."""

    @abstractmethod
    def _joined(self, choices: Sequence[Json]) -> Generation:
        """Put the pieces of a streamed answer together."""

    def _note_scored(self, made: Generation) -> None:  # noqa: B027 (optional)
        """Look at the answer to a trial that asked for the prompt's logprobs."""

    def _takes(self, fields: Json) -> bool:
        try:
            self._post(self._body(TRIAL_PROMPT, TRIAL_SETTINGS) | fields)
        except RequestFailed:
            return False
        return True

    def _body(self, prompt: str | Chat, settings: Settings) -> Json:
        body: Json = {"model": self._model, **self._prompt_fields(prompt)}
        body |= {"max_tokens": settings.max_new_tokens}
        body |= {"temperature": settings.temperature, "stream": settings.stream}
        if settings.stop:
            body["stop"] = settings.stop
        if settings.min_new_tokens:
            body["min_tokens"] = settings.min_new_tokens
        if settings.temperature:
            body |= {
                "top_p": settings.top_p,
                "top_k": settings.top_k or -1,
                "min_p": 0.0,
                "seed": settings.seed,
            }
        if self._states_penalty:
            body |= dict.fromkeys(
                ("repetition_penalty", "repeat_penalty"), settings.repetition_penalty
            )
            body["repeat_last_n"] = -1
        if settings.stream:
            body["stream_options"] = {"include_usage": True}
        elif count := min(settings.logprobs, self.most_logprobs):
            body |= self._logprob_fields(count, settings.prompt_logprobs and self._scores_prompts)
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        return {key: value for key, value in body.items() if key not in self._refused}

    def _post(self, body: Json) -> Generation:
        started = time.perf_counter()
        with self._http.post(self.path, body, "a completion") as reply:
            if body["stream"]:
                return self._streamed(events(reply), started)
            answer = json.loads(reply.read())
            return replace(
                self._read(answer, body),
                finish_reason=answer["choices"][0].get("finish_reason"),
                arrivals=[time.perf_counter() - started],
            )

    def _with_steps(
        self, made: Generation, choice: Json, positions: Sequence[Position]
    ) -> Generation:
        """Add the generated tokens and their logprobs, as far as they can be told."""
        tokens = choice.get("token_ids")
        if not tokens and len(positions) == made.token_count:
            tokens = self._reader.chosen(positions, made.text)
        is_aligned = len(positions) == (len(tokens) if tokens else made.token_count)
        steps = steps_of(positions) if is_aligned and positions else None
        return replace(made, tokens=tokens, logprobs=steps)

    def _streamed(self, chunks: Iterable[Json], started: float) -> Generation:
        pieces: list[Json] = []
        arrivals = []
        usage: Json = {}
        reason = None
        ended = False
        for chunk in chunks:
            if "error" in chunk:
                raise RequestFailed(f"{self._http.endpoint.redact(str(chunk['error'])):.300}")
            choices = chunk.get("choices") or []
            reason = next((c["finish_reason"] for c in choices if c.get("finish_reason")), reason)
            ended |= chunk is END_OF_STREAM or reason is not None
            usage = chunk.get("usage") or usage
            pieces += choices
            piece = self._joined(choices)
            if piece.text or piece.turn not in (None, Turn()):
                arrivals.append(time.perf_counter() - started)
        if not ended:
            raise unreachable(self._http.endpoint, "a stream was cut short")
        return replace(
            self._joined(pieces),
            prompt_count=usage.get("prompt_tokens"),
            token_count=usage.get("completion_tokens"),
            finish_reason=reason,
            arrivals=arrivals,
        )


class Completions(Route):
    """Continues a finished prompt."""

    path = "completions"
    _echoes_text = False

    def _prompt_fields(self, prompt: str | Chat) -> Json:
        return {"prompt": prompt}

    def _logprob_fields(self, count: int, of_prompt: bool) -> Json:
        return {"logprobs": count, "echo": True} if of_prompt else {"logprobs": count}

    def _note_scored(self, made: Generation) -> None:
        # vLLM leaves the prompt's text out of an echo when it is asked for token ids.
        self._echoes_text = TRIAL_PROMPT in made.text

    def _read(self, answer: Json, body: Json) -> Generation:
        choice = answer["choices"][0]
        usage = answer.get("usage") or {}
        count = usage.get("prompt_tokens")
        made = usage.get("completion_tokens")
        positions = self._reader.positions(choice.get("logprobs") or {})
        # Nothing predicts the first token of an echoed prompt, so it has no list.
        whole = _are_whole(positions[1:] if body.get("echo") else positions)
        text = choice["text"]
        prompt_ids = choice.get("prompt_token_ids")
        prompt_steps = None
        # Some engines ignore `echo`, and some leave the end token out.
        if body.get("echo") and count and made and len(positions) - count in (made, made - 1):
            prompt_ids = prompt_ids or own_ids(positions[:count])
            prompt_steps = steps_of(positions[1:count])
            positions = positions[count:]
            text = self._without_prompt(text, body["prompt"]) if self._echoes_text else text
        known = Generation(text, None, prompt_ids, count, None, prompt_steps, whole, made)
        return self._with_steps(known, choice, positions)

    def _joined(self, choices: Sequence[Json]) -> Generation:
        return Generation("".join(choice["text"] for choice in choices))

    def _without_prompt(self, text: str, prompt: str) -> str:
        tokenizer = self._defaults.tokenizer
        ids = tokenizer.encode(prompt).ids
        echoes = [prompt, *(tokenizer.decode(ids, skip) for skip in (False, True))]
        return text.removeprefix(next((echo for echo in echoes if text.startswith(echo)), ""))


class ChatCompletions(Route):
    """Answers messages, to which the engine applies its own template. A text is one message."""

    path = "chat/completions"

    def _prompt_fields(self, prompt: str | Chat) -> Json:
        return prompt.fields if isinstance(prompt, Chat) else user_turn(prompt)

    def _logprob_fields(self, count: int, of_prompt: bool) -> Json:
        fields = {"logprobs": True, "top_logprobs": count}
        return fields | {"prompt_logprobs": count} if of_prompt else fields

    def _body(self, prompt: str | Chat, settings: Settings) -> Json:
        # Under a constraint, logprobs are not the model's own.
        is_constrained = isinstance(prompt, Chat) and prompt.is_constrained
        return super()._body(prompt, replace(settings, logprobs=0) if is_constrained else settings)

    def _read(self, answer: Json, body: Json) -> Generation:
        choice = answer["choices"][0]
        usage = answer.get("usage") or {}
        positions = self._reader.positions(choice.get("logprobs") or {})
        # vLLM's own field, which names tokens by their ids.
        prompt_steps = [
            step_of((int(token), entry["logprob"]) for token, entry in position.items())
            for position in (answer.get("prompt_logprobs") or [])[1:]
        ]
        known = replace(
            _message_of([choice["message"]]),
            prompt_ids=answer.get("prompt_token_ids"),
            prompt_count=usage.get("prompt_tokens"),
            prompt_logprobs=prompt_steps or None,
            whole_lists=_are_whole(positions),
            token_count=usage.get("completion_tokens"),
        )
        return self._with_steps(known, choice, positions)

    def _joined(self, choices: Sequence[Json]) -> Generation:
        return _message_of([choice.get("delta") or {} for choice in choices])


def _message_of(parts: Sequence[Json]) -> Generation:
    """Read a message, which a stream gives in many parts."""
    text = "".join(part.get("content") or "" for part in parts)
    thoughts = (part.get("reasoning_content") or part.get("reasoning") or "" for part in parts)
    functions = defaultdict(list)
    for part in parts:
        for place, call in enumerate(part.get("tool_calls") or ()):
            functions[call.get("index", place)].append(call.get("function") or {})
    calls = tuple(
        ToolCall(
            "".join(piece.get("name") or "" for piece in pieces),
            "".join(piece.get("arguments") or "" for piece in pieces),
        )
        for pieces in functions.values()
    )
    return Generation(text, turn=Turn("".join(thoughts), calls))


def _are_whole(positions: Sequence[Position]) -> bool:
    """Say whether every listed token could be told by its id."""
    return all(len(each) > 1 and None not in (token.id for token in each) for each in positions)
