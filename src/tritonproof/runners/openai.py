"""Any server with OpenAI's /v1/completions: vLLM, SGLang, llama.cpp, `transformers serve`."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

from tritonproof.decoding.settings import Settings, cut_at_stop
from tritonproof.errors import InputError, RequestFailed
from tritonproof.runners.generation import (
    EngineFeatures,
    Generation,
    GenerationDefaults,
    Prompt,
    Steps,
)
from tritonproof.triton.client import unreachable
from tritonproof.triton.http import Http, events

Json = dict[str, Any]

_IN_FLIGHT = 4
_UNSUPPORTED = ("num_beams", "no_repeat_ngram_size")
_TRIAL_PROMPT = "Hello there"
# Fields that some engine refuses. Each is tried once, with this value.
_OPTIONAL: Json = {
    "logprobs": 1,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "top_k": -1,
    "min_p": 0.0,
    "min_tokens": 0,
    "repetition_penalty": 1.0,
    # llama.cpp's name for it, and how far it looks back.
    "repeat_penalty": 1.0,
    "repeat_last_n": -1,
}


class OpenAiGenerator:
    """Asks an engine for completions, with those optional fields that it turns out to take."""

    features = EngineFeatures()

    def __init__(self, http: Http, model: str, defaults: GenerationDefaults) -> None:
        settings = defaults.settings
        self._http = http
        self._model = model
        self._tokenizer = defaults.tokenizer
        self._states_penalty = (
            "repetition_penalty" in defaults.stated or settings.repetition_penalty != 1
        )
        self._path = (
            f"{http.endpoint.path.removesuffix('/completions').removesuffix('/v1')}/v1/completions"
        )
        plain = self._try({})
        if isinstance(plain, RequestFailed):
            raise InputError(
                f"{http.endpoint.url} gives no completion for '{model}': {plain}. Check the name."
            )
        self._refused = {
            k for k, v in _OPTIONAL.items() if isinstance(self._try({k: v}), RequestFailed)
        }
        # An echo is of use only if the prompt's logprobs can be told from the rest.
        ids = {
            key: True for key in _OPTIONAL if key.startswith("return") and key not in self._refused
        }
        if not getattr(self._try({"echo": True, "logprobs": 1, **ids}), "prompt_logprobs", None):
            self._refused.add("echo")
        if isinstance(
            self._try({"stream": True, "stream_options": {"include_usage": True}}), RequestFailed
        ):
            self._refused.add("stream_options")
        lacking = {*_UNSUPPORTED, *(self._refused & {"repetition_penalty"})}
        for key in sorted(
            key for key in lacking if getattr(settings, key) != getattr(Settings(), key)
        ):
            raise InputError(f"This engine takes no '{key}'. Turn it off under 'task_options'.")

    def generate(self, prompts: Sequence[Prompt], settings: Settings) -> list[Generation]:
        with ThreadPoolExecutor(_IN_FLIGHT) as threads:
            made = list(
                threads.map(lambda prompt: self._complete(self._body(prompt, settings)), prompts)
            )
        # Some engines leave the stop string in.
        cuts = (cut_at_stop(each.text, settings.stop) for each in made)
        return [
            g if cut is None else replace(g, text=cut) for g, cut in zip(made, cuts, strict=True)
        ]

    def _try(self, fields: Json) -> Generation | RequestFailed:
        body = {"model": self._model, "prompt": _TRIAL_PROMPT, "max_tokens": 1, "temperature": 0}
        try:
            return self._complete(body | fields)
        except RequestFailed as error:
            return error

    def _body(self, prompt: Prompt, settings: Settings) -> Json:
        body: Json = {"model": self._model, "prompt": prompt, "max_tokens": settings.max_new_tokens}
        body |= {"temperature": settings.temperature, "stream": settings.stream}
        body |= {"stop": settings.stop} if settings.stop else {}
        body |= {"min_tokens": settings.min_new_tokens} if settings.min_new_tokens else {}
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
        elif settings.logprobs:
            body |= {
                "logprobs": settings.logprobs,
                "return_token_ids": True,
                "return_tokens_as_token_ids": True,
            }
            body |= {"echo": True} if settings.prompt_logprobs else {}
        return {key: value for key, value in body.items() if key not in self._refused}

    def _complete(self, body: Json) -> Generation:
        started = time.perf_counter()
        headers = {"content-type": "application/json"}
        with self._http.open(self._path, json.dumps(body).encode(), headers) as reply:
            if reply.status != 200:
                reason = (
                    f"HTTP {reply.status}: "
                    f"{self._http.endpoint.redact(reply.read().decode(errors='replace')):.300}"
                )
                busy = reply.status in (429, 502, 503, 504)
                raise unreachable(self._http.endpoint, reason) if busy else RequestFailed(reason)
            try:
                if body.get("stream"):
                    return _streamed(events(reply), started)
                answer = json.loads(reply.read())
                made = self._read(answer["choices"][0], answer.get("usage") or {}, body)
                return replace(made, arrivals=[time.perf_counter() - started])
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise RequestFailed(f"the reply is not a completion ({error!r:.80})") from error

    def _read(self, choice: Json, usage: Json, body: Json) -> Generation:
        count, made = usage.get("prompt_tokens"), usage.get("completion_tokens")
        tokens, steps, whole = self._steps(choice.get("logprobs") or {})
        text, prompt_ids, prompt_steps = choice["text"], choice.get("prompt_token_ids"), None
        # Some engines ignore `echo`, and some leave the end token out.
        if (
            body.get("echo")
            and count
            and made is not None
            and len(tokens) - count in (made, made - 1)
        ):
            prompt_ids = prompt_ids or _all_known(tokens[:count])
            prompt_steps, tokens, steps = steps[1:count], tokens[count:], steps[count:]
            text = self._without_prompt(text, body["prompt"], prompt_ids)
        known = choice.get("token_ids") or (_all_known(tokens) if len(tokens) == made else None)
        scored = steps if known and len(steps) == len(known) else None
        return Generation(text, known, prompt_ids, count, scored, prompt_steps, whole, made)

    def _without_prompt(self, text: str, prompt: Prompt, ids: list[int] | None) -> str:
        ids = ids or (None if isinstance(prompt, str) else list(prompt))
        spelt = (
            self._tokenizer.decode(ids, skip_special_tokens=skip) for skip in (False, True) if ids
        )
        echoes = [*spelt, *([prompt] if isinstance(prompt, str) else [])]
        return text.removeprefix(next((echo for echo in echoes if text.startswith(echo)), ""))

    def _steps(self, logprobs: Json) -> tuple[list[int | None], Steps, bool]:
        """The id of each token, the logprobs at each position, and whether all ids are known."""
        if "content" in logprobs:
            rows = [
                [(e.get("id", e["token"]), e["logprob"]) for e in (item, *item["top_logprobs"])]
                for item in logprobs["content"] or []
            ]
        else:
            chosen = zip(
                logprobs.get("tokens", []), logprobs.get("token_logprobs", []), strict=True
            )
            tops = logprobs.get("top_logprobs") or []
            rows = [
                [own, *((tops[n] or {}) if n < len(tops) else {}).items()]
                for n, own in enumerate(chosen)
            ]
        by_id = [[(self._id(token), value) for token, value in row] for row in rows]
        steps = [{i: float(v) for i, v in row if i is not None and v is not None} for row in by_id]
        whole = all(len(row) > 1 for row in by_id[1:]) and all(
            i is not None for row in by_id for i, _ in row
        )
        return [row[0][0] for row in by_id], steps, whole

    def _id(self, token: str | int) -> int | None:
        if isinstance(token, int) or token.startswith("token_id:"):
            return int(str(token).removeprefix("token_id:"))
        ids = self._spellings.get(token, [])
        return ids[0] if len(ids) == 1 else None

    @cached_property
    def _spellings(self) -> dict[str, list[int]]:
        """SGLang names a token only by its text, which several tokens may share."""
        spellings = defaultdict(list)
        for number in range(self._tokenizer.get_vocab_size()):
            spellings[self._tokenizer.decode([number], False)].append(number)
        return spellings


def _all_known(ids: list[int | None]) -> list[int] | None:
    return None if None in ids or not ids else [token for token in ids if token is not None]


def _streamed(chunks: Iterable[Json], started: float) -> Generation:
    text, arrivals, count = "", [], None
    for chunk in chunks:
        if "error" in chunk:
            raise RequestFailed(str(chunk["error"])[:300])
        count = (chunk.get("usage") or {}).get("completion_tokens", count)
        if piece := "".join(choice["text"] for choice in chunk["choices"]):
            text += piece
            arrivals.append(time.perf_counter() - started)
    return Generation(text, token_count=count, arrivals=arrivals)
