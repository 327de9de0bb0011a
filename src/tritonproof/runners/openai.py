"""Any server with OpenAI's /v1/completions: vLLM, SGLang, llama.cpp, `transformers serve`."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

from tritonproof.decoding.settings import Settings
from tritonproof.errors import InputError, RequestFailed
from tritonproof.runners.generation import Generation, Prompt, Steps
from tritonproof.runners.http import Http, events
from tritonproof.runners.triton.client import unreachable

Json = dict[str, Any]

# What an engine may refuse, most useful first. The first set that it takes is used throughout.
_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
_OFFERS = (("logprobs", "echo", "ids"), ("logprobs", "echo"), ("logprobs",), ())
_IN_FLIGHT = 4
_UNSUPPORTED = ("num_beams", "no_repeat_ngram_size")


class OpenAiGenerator:
    is_ours = False

    def __init__(self, http: Http, model: str, tokenizer: Any, settings: Settings) -> None:
        for key in (
            key for key in _UNSUPPORTED if getattr(settings, key) != getattr(Settings(), key)
        ):
            raise InputError(
                f"The OpenAI protocol has no '{key}'. Turn it off under 'task_options'."
            )
        self._http = http
        self._model = model
        self._tokenizer = tokenizer
        self._path = (
            f"{http.endpoint.path.removesuffix('/completions').removesuffix('/v1')}/v1/completions"
        )
        trial = Settings(max_new_tokens=1, logprobs=1, prompt_logprobs=True)
        for self._offer in _OFFERS:
            try:
                self._complete("Hello there", trial)
                return
            except RequestFailed as error:
                refusal = error
        raise InputError(
            f"{http.endpoint.url} gives no completion for '{model}': {refusal}. Check the name."
        )

    def generate(self, prompts: Sequence[Prompt], settings: Settings) -> list[Generation]:
        with ThreadPoolExecutor(_IN_FLIGHT) as threads:
            return list(threads.map(lambda prompt: self._complete(prompt, settings), prompts))

    def _body(self, prompt: Prompt, settings: Settings) -> Json:
        body: Json = {"model": self._model, "prompt": prompt, "max_tokens": settings.max_new_tokens}
        body |= {"temperature": settings.temperature, "stream": settings.stream}
        plain = Settings()
        names = {"min_new_tokens": "min_tokens"}
        for key in ("top_p", "top_k", "seed", "stop", "repetition_penalty", "min_new_tokens"):
            if getattr(settings, key) != getattr(plain, key):
                body[names.get(key, key)] = getattr(settings, key)
        if "repetition_penalty" in body and "ids" in self._offer:
            # llama.cpp's name for it.
            body["repeat_penalty"] = body["repetition_penalty"]
        if settings.logprobs and not settings.stream:
            extras: dict[str, Json] = {"logprobs": {"logprobs": settings.logprobs}, "ids": _IDS}
            extras["echo"] = {"echo": True} if settings.prompt_logprobs else {}
            for name in self._offer:
                body |= extras[name]
        return body

    def _complete(self, prompt: Prompt, settings: Settings) -> Generation:
        body, started = self._body(prompt, settings), time.perf_counter()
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
                if settings.stream:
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
        # Some engines ignore `echo`, so only the reply can tell whether the prompt is in it.
        if body.get("echo") and count and made is not None and len(tokens) == count + made:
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
        for number in range(len(self._tokenizer)):
            spellings[self._tokenizer.backend_tokenizer.decode([number], False)].append(number)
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
