"""Asks any server with OpenAI's /v1/completions for text, such as vLLM, SGLang or llama.cpp."""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tritonproof.core.generation import (
    MOST_LOGPROBS,
    TRIAL_SETTINGS,
    EngineFeatures,
    Generation,
    GenerationDefaults,
)
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed, ServerError
from tritonproof.runners.external_engine import TRIAL_PROMPT, ExternalGenerator
from tritonproof.runners.openai_logprobs import LogprobReader, own_ids, steps_of
from tritonproof.triton.client import unreachable
from tritonproof.triton.http import END_OF_STREAM, Http, events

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
# OpenAI's own limit, which Triton's frontend keeps, is 5.
_LOGPROB_LIMITS = (MOST_LOGPROBS, 5, 1)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


class OpenAiGenerator(ExternalGenerator):
    """Asks an engine for completions, with those optional fields that it turns out to take."""

    def __init__(self, http: Http, model: str, defaults: GenerationDefaults) -> None:
        super().__init__(model, defaults)
        self._http = http
        self._reader = LogprobReader(defaults)
        self._root = http.endpoint.path.removesuffix("/completions").removesuffix("/v1") + "/v1"
        self._states_penalty = (
            "repetition_penalty" in defaults.stated or defaults.settings.repetition_penalty != 1
        )
        self._refused = set(_OPTIONAL)
        self._echoes_text = False
        self._first_answer()
        self._refused = {key for key, value in _OPTIONAL.items() if not self._takes({key: value})}
        if not self._takes({"stream": True, "stream_options": {"include_usage": True}}):
            self._refused.add("stream_options")
        lacks = {setting for key, setting in _SETTING_OF_FIELD.items() if key in self._refused}
        most = next((count for count in _LOGPROB_LIMITS if self._takes({"logprobs": count})), 0)
        self._adopt(
            EngineFeatures(
                context=self._stated_context(), most_logprobs=most, lacks=frozenset(lacks)
            )
        )
        self._try_echo()

    def _takes(self, fields: Json) -> bool:
        try:
            self._post(self._body(TRIAL_PROMPT, TRIAL_SETTINGS) | fields)
        except RequestFailed:
            return False
        return True

    def _try_echo(self) -> None:
        """An echo is of use only if the prompt's logprobs can be told from the rest."""
        made = self._try(replace(TRIAL_SETTINGS, logprobs=1, prompt_logprobs=True))
        if isinstance(made, RequestFailed) or not made.prompt_logprobs:
            self._refused.add("echo")
        else:
            # vLLM leaves the prompt's text out of an echo when it is asked for token ids.
            self._echoes_text = TRIAL_PROMPT in made.text

    def _stated_context(self) -> int | None:
        """vLLM and SGLang list their limit with each model. A gateway may hide that list."""
        with (
            suppress(ServerError, *_MALFORMED),
            self._http.open(f"{self._root}/models", None, {}) as reply,
        ):
            cards = {card["id"]: card for card in json.loads(reply.read())["data"]}
            return int(cards[self._name]["max_model_len"])
        return None

    def _complete(self, prompt: str, settings: Settings) -> Generation:
        return self._post(self._body(prompt, settings))

    def _body(self, prompt: str, settings: Settings) -> Json:
        body: Json = {"model": self._name, "prompt": prompt, "max_tokens": settings.max_new_tokens}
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
        elif count := min(settings.logprobs, self.features.most_logprobs):
            body |= {
                "logprobs": count,
                "return_token_ids": True,
                "return_tokens_as_token_ids": True,
            }
            if settings.prompt_logprobs:
                body["echo"] = True
        return {key: value for key, value in body.items() if key not in self._refused}

    def _post(self, body: Json) -> Generation:
        started = time.perf_counter()
        headers = {"content-type": "application/json"}
        path = f"{self._root}/completions"
        with self._http.open(path, json.dumps(body).encode(), headers) as reply:
            if reply.status != 200:
                text = self._http.endpoint.redact(reply.read().decode(errors="replace"))
                raise RequestFailed(f"HTTP {reply.status}: {text:.300}")
            try:
                if body["stream"]:
                    return self._streamed(events(reply), started)
                answer = json.loads(reply.read())
                made = self._read(answer["choices"][0], answer.get("usage") or {}, body)
                return replace(made, arrivals=[time.perf_counter() - started])
            except _MALFORMED as error:
                raise RequestFailed(f"the reply is not a completion ({error!r:.80})") from error

    def _read(self, choice: Json, usage: Json, body: Json) -> Generation:
        count = usage.get("prompt_tokens")
        made = usage.get("completion_tokens")
        positions = self._reader.positions(choice.get("logprobs") or {})
        # Nothing predicts the first token of an echoed prompt, so it has no list.
        listed = positions[1:] if body.get("echo") else positions
        whole = all(len(p) > 1 and None not in (token.id for token in p) for p in listed)
        text = choice["text"]
        prompt_ids = choice.get("prompt_token_ids")
        prompt_steps = None
        # Some engines ignore `echo`, and some leave the end token out.
        if body.get("echo") and count and made and len(positions) - count in (made, made - 1):
            prompt_ids = prompt_ids or own_ids(positions[:count])
            prompt_steps = steps_of(positions[1:count])
            positions = positions[count:]
            text = self._without_prompt(text, body["prompt"]) if self._echoes_text else text
        tokens = choice.get("token_ids")
        if not tokens and len(positions) == made:
            tokens = self._reader.chosen(positions, text)
        aligned = len(positions) == (len(tokens) if tokens else made)
        steps = steps_of(positions) if aligned and positions else None
        return Generation(text, tokens, prompt_ids, count, steps, prompt_steps, whole, made)

    def _without_prompt(self, text: str, prompt: str) -> str:
        tokenizer = self._defaults.tokenizer
        ids = tokenizer.encode(prompt).ids
        echoes = [prompt, *(tokenizer.decode(ids, skip) for skip in (False, True))]
        return text.removeprefix(next((echo for echo in echoes if text.startswith(echo)), ""))

    def _streamed(self, chunks: Iterable[Json], started: float) -> Generation:
        text = ""
        arrivals = []
        count = None
        ended = False
        for chunk in chunks:
            if "error" in chunk:
                raise RequestFailed(f"{self._http.endpoint.redact(str(chunk['error'])):.300}")
            choices = chunk.get("choices") or []
            ended |= chunk is END_OF_STREAM or any(each.get("finish_reason") for each in choices)
            count = (chunk.get("usage") or {}).get("completion_tokens", count)
            if piece := "".join(choice["text"] for choice in choices):
                text += piece
                arrivals.append(time.perf_counter() - started)
        if not ended:
            raise unreachable(self._http.endpoint, "a stream was cut short")
        return Generation(text, token_count=count, arrivals=arrivals)
