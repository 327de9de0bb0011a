"""An engine's greedy answers as tensors, by which one server is held to another with no model."""

import json
import math
import re
from contextlib import suppress
from typing import Any

import numpy as np

from tritonproof.core.generation import comparable
from tritonproof.deployments.openai.vectors import OpenAiConnection
from tritonproof.errors import InputError, RequestFailed
from tritonproof.tensors import Arrays, Signature, TensorInfo, alternatives_of, as_text, strings

Json = dict[str, Any]

_TOKENS = 16
_LISTED = 5
# Two engines in half precision may each choose the other of two tokens that are this close.
_NEAR_TIE = 0.5
_TEXT = "text"


class ChatAnswers(OpenAiConnection):
    """Each string of a row is a message in JSON, or else a user's text."""

    path = "chat/completions"
    _input = "messages"

    def _signature(self) -> Signature:
        self.run({self._input: strings(["Hello there"], (1, 1))})
        outputs = (
            TensorInfo("prompt_tokens", "INT64", (-1, 1)),
            # In falling order, so that a near-tie changes nothing.
            TensorInfo("first_probabilities", "FP32", (-1, _LISTED)),
            TensorInfo(_TEXT, "BYTES", (-1, 1)),
        )
        return Signature((TensorInfo(self._input, "BYTES", (-1, -1)),), outputs, 1)

    def _asked(self, texts: list[str]) -> Json:
        return {"messages": list(map(_message, texts)), "logprobs": True, "top_logprobs": _LISTED}

    def run(self, inputs: Arrays) -> Arrays:
        asked = self._asked(as_text(inputs[self._input]).ravel().tolist())
        body = {"model": self.name, "max_tokens": _TOKENS, "temperature": 0, **asked}
        with self._http.post(self.path, body, "a completion") as reply:
            answer = json.loads(reply.read())
            steps = _steps(answer["choices"][0].get("logprobs") or {})
            count = int(answer["usage"]["prompt_tokens"])
            said = _said(answer["choices"][0])
        if said and not steps:
            raise InputError(
                f"{self._http.endpoint.url} gives no logprobs, so a near-tie cannot be told from a "
                "fault. Name the model itself with --reference."
            )
        spelt = comparable("".join(token for token, _ in steps))
        if _letters(said) != _letters(spelt):
            raise RequestFailed(f"its text {said!r:.60} is not what its tokens spell")
        best = sorted((value for _, listed in steps[:1] for _, value in listed), reverse=True)
        first = [math.exp(value) for value in best] + [0.0] * _LISTED
        return {
            "prompt_tokens": np.array([[count]]),
            "first_probabilities": np.array([first[:_LISTED]], np.float32),
            _TEXT: strings([spelt], (1, 1)),
            alternatives_of(_TEXT): np.array([[json.dumps({"starts": _other_starts(steps)})]]),
        }


class PlainAnswers(ChatAnswers):
    """The strings of a row are the lines of a finished prompt."""

    path = "completions"
    _input = "prompt"

    def _asked(self, texts: list[str]) -> Json:
        return {"prompt": "\n".join(texts), "logprobs": _LISTED}


# For each step, the token that was chosen, and the best tokens with their logprobs.
_Steps = list[tuple[str, list[tuple[str, float]]]]


def _message(text: str) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(given := json.loads(text), dict) and "role" in given:
            return given
    return {"role": "user", "content": text}


def _said(choice: Json) -> str:
    message = choice.get("message") or {"content": choice["text"]}
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return f"{reasoning or ''}{message.get('content') or ''}"


def _letters(text: str) -> str:
    """Engines differ in how they name special tokens, spaces and parts of characters."""
    return re.sub(r"<[^<>]*>|\\x[0-9a-f]{2}|bytes:|[^A-Za-z0-9]", "", text)


def _steps(logprobs: Json) -> _Steps:
    if "content" in logprobs:
        return [
            (step["token"], [(each["token"], each["logprob"]) for each in step["top_logprobs"]])
            for step in logprobs["content"] or ()
        ]
    columns = zip(logprobs.get("tokens", ()), logprobs.get("top_logprobs", ()), strict=True)
    return [(token, list(listed.items())) for token, listed in columns]


def _other_starts(steps: _Steps) -> list[str]:
    """Return the text up to the other side of each near-tie."""
    starts = []
    for at, (chosen, listed) in enumerate(steps):
        best = max((value for _, value in listed), default=0.0)
        before = "".join(token for token, _ in steps[:at])
        rivals = (token for token, value in listed if token != chosen and best - value <= _NEAR_TIE)
        starts += [comparable(before + token) for token in rivals]
    return starts
