"""Draws seeded requests that go beyond any data. Nothing here runs a model."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

import numpy as np

from tritonproof.runners.generation import EngineFeatures, Prompt
from tritonproof.tasks.generation.task import GenerationTask
from tritonproof.tasks.sample_text import random_text
from tritonproof.tasks.thresholds import length_thresholds
from tritonproof.validation.checks import ProbeCheck
from tritonproof.validation.deployment import Round, in_turn
from tritonproof.validation.generation.deployment import GenerationRequest

_LENGTHS = (1, 2, 7, 8, 9, 33, 129, 257)
# This goes past the 256 positions at which tables are often frozen.
_LONG_DECODE = 270
# An engine that cannot be forced is asked for fewer steps, since its text must be followed.
_TEXT_DECODE = 96
_SWEEP_LENGTH = 128
# The longest probe when long prompts are left out.
_SHORT_PROMPT = 64
# Unless the user sets a length, probes go this far to pass a threshold, which covers one at 8,192.
_THRESHOLD_REACH = 8704
# A decode starts this many tokens before a threshold, and goes as many past it.
CROSSING = 4
# The length of the prompt that shares a request with one past a threshold.
SHORT_PARTNER = 9
# Some engines keep a few tokens of their context for themselves.
_RESERVED = 8


class GenerationProbes:
    """Draws prompts as token ids, or as text for an engine that takes no ids."""

    def __init__(self, task: GenerationTask, seed: int, features: EngineFeatures) -> None:
        self._task = task
        self._features = features
        self._random = np.random.default_rng(seed)
        self._plain = replace(
            task.settings,
            max_new_tokens=min(8, task.settings.max_new_tokens),
            min_new_tokens=0,
            temperature=0.0,
            num_beams=1,
            stop=(),
            logprobs=task.options.top_logprobs,
            prompt_logprobs=True,
        )
        self._context = task.facts.context
        if not features.whole_context:
            self._context = min(features.context or self._context, self._context) - _RESERVED
        answer = 0 if task.facts.has_encoder else task.settings.max_new_tokens
        # The longest prompt that this engine can answer in full.
        self.room = task.longest_prompt
        if not task.facts.hearing:
            self.room = min(self.room, self._context - answer)
        self._longest = min(self.room, task.options.long_prompt_tokens or _SHORT_PROMPT)
        is_set = "long_prompt_tokens" in task.options.model_fields_set
        self._reach = self._longest if is_set else min(self.room, _THRESHOLD_REACH)
        named = [n for n in length_thresholds(task.checkpoint.config) if n < task.facts.context]
        # The lengths at which the model computes differently: those probed, and those out of reach.
        self.thresholds = [n for n in named if n < self._reach]
        self.unprobed_thresholds = [n for n in named if n >= self._reach]

    @property
    def longest(self) -> int:
        """The most tokens that a probe holds, leaving aside a short answer."""
        return max([self._longest, _TEXT_DECODE + 8, *map(self._past, self.thresholds)])

    def checks(self, in_flight: int) -> list[ProbeCheck]:
        """Return the checks that are nothing but requests."""
        request = self._request
        longest = self._longest
        lengths = sorted({min(length, longest) for length in (*_LENGTHS, longest)})
        unequal = tuple(self.prompt(length) for length in (17, 1, 60, 5, 33, 18))
        alike = [GenerationRequest((prompt,), self._plain) for prompt in self._alike()]
        burst = [
            request(4 + 3 * n, max_new_tokens=1 + n % self._plain.max_new_tokens) for n in range(8)
        ]
        return [
            _in_turn(
                "lengths",
                f"prompts of 1 to {longest} tokens",
                [request(n, max_new_tokens=min(2, self._plain.max_new_tokens)) for n in lengths],
            ),
            _in_turn(
                "padding",
                "unequal prompts in one batch, each held to the reference on it alone",
                [GenerationRequest(unequal, self._plain)],
            ),
            _in_turn(
                "repeats",
                "two prompts that start alike, as A A B B A A",
                [alike[n] for n in (0, 0, 1, 1, 0, 0)],
            ),
            self._long_decode(),
            ProbeCheck(
                "concurrency",
                f"up to {min(in_flight, 8)} distinct requests at once",
                [Round.together(burst[n : n + in_flight]) for n in range(0, 8, in_flight)]
                * (in_flight > 1),
            ),
            self._vocabulary(),
            self._sampling(),
            *([self._across_thresholds()] if self.thresholds else []),
        ]

    def prompt(self, length: int) -> Prompt:
        """Return a random prompt of that many tokens, or as near below as text and room allow."""
        length = min(length, self.room)
        return self.ids(length) if self._features.token_prompts else self.filler(length)

    def filler(self, length: int) -> str:
        """Return a random text of that many tokens, or as near below as the context allows."""
        length = min(length, self._context)
        text = random_text(length, self._random)

        def size(end: int) -> int:
            return len(self._task.encode(text[:end]))

        end = bisect_left(range(len(text)), length, lo=1, key=size)
        while end > 1 and size(end) > length:
            end -= 1
        return text[:end]

    def ids(self, count: int) -> tuple[int, ...]:
        """Return random token ids from the whole vocabulary."""
        return tuple(self._random.integers(self._task.facts.vocabulary, size=count).tolist())

    def too_long(self) -> Prompt:
        """Return a prompt that no right engine can answer."""
        return (0,) * (self._task.facts.context + 1)

    def _alike(self) -> tuple[Prompt, Prompt]:
        first: Any = self.prompt(12)
        other: Any = self.prompt(12)
        return first, first[:-2] + other[-2:]

    def _request(self, length: int, **changes: object) -> GenerationRequest:
        return GenerationRequest((self.prompt(length),), self._plain.changed(changes))

    def _decoding(self, count: int) -> dict[str, object]:
        """Return the settings for that many steps, which no end token cuts short if it can be."""
        if self._features.forced_tokens:
            return {"forced_token_ids": self.ids(count)}
        return {"max_new_tokens": count}

    def _sampling(self) -> ProbeCheck:
        """Send one prompt under four seeds, and then under the first again."""
        warm = {"temperature": 0.9, "top_k": 12, "top_p": 0.8, "prompt_logprobs": False}
        warm = {key: value for key, value in warm.items() if key not in self._features.lacks}
        if "temperature" not in warm:
            return ProbeCheck("sampling", "the engine takes no temperature", [])
        request = self._request(9, repetition_penalty=1.0, no_repeat_ngram_size=0, **warm)
        seeded = [
            replace(request, settings=replace(request.settings, seed=n)) for n in (0, 1, 2, 3, 0)
        ]
        bounds = " and ".join(key.replace("_", "-") for key in ("top_k", "top_p") if key in warm)
        about = f"samples vary, and stay inside {bounds}" if bounds else "samples vary"
        return ProbeCheck("sampling", about, [Round(seeded)])

    def _long_decode(self) -> ProbeCheck:
        count = _LONG_DECODE if self._features.forced_tokens else _TEXT_DECODE
        count = min(count, max(self._context - 16, 1))
        steps = self._decoding(count)
        about = f"up to {count} cached steps, against one pass with no cache"
        return _in_turn(
            "long-decode", about, [self._request(min(8, self._context - count), **steps)]
        )

    def _past(self, threshold: int) -> int:
        """A window that is ignored shows more with each token that should have left it."""
        return min(threshold + threshold // 16 + 2 * CROSSING, self._reach)

    def _across_thresholds(self) -> ProbeCheck:
        requests = []
        for threshold in self.thresholds:
            # The logprobs of a whole long prompt would take gigabytes on both sides.
            whole = self._past(threshold) <= self._longest
            start = max(threshold - CROSSING, 1)
            steps = self._decoding(min(2 * CROSSING + 1, self._context - start))
            requests.append(self._request(start, prompt_logprobs=whole, **steps))
            # A short prompt goes with the long one, since a batch may switch as a whole.
            pair = (self.prompt(self._past(threshold)), self.prompt(min(SHORT_PARTNER, threshold)))
            requests.append(GenerationRequest(pair, replace(self._plain, prompt_logprobs=whole)))
        lengths = ", ".join(f"{threshold:,}" for threshold in self.thresholds)
        about = f"a prompt past, and a decode across, each length that the config names ({lengths})"
        return _in_turn("thresholds", about, requests)

    def _vocabulary(self) -> ProbeCheck:
        task = self._task
        total = task.facts.vocabulary
        count = task.options.probed_token_ids
        if not (self._features.token_prompts and count):
            return ProbeCheck("vocabulary", "no token ids are sent", [])
        ends = [*range(min(count // 8, total)), *range(max(total - count // 8, 0), total)]
        ids = list(dict.fromkeys([*ends, *self._random.permutation(total).tolist()]))[:count]
        requests = self._sweeping(self._random.permutation(ids).tolist())
        return _in_turn(
            "vocabulary", f"{len(ids):,} of {total:,} token ids, both ends included", requests
        )

    def _sweeping(self, ids: list[int]) -> list[GenerationRequest]:
        width = min(_SWEEP_LENGTH, self.room)
        settings = replace(self._plain, max_new_tokens=1)
        prompts = (tuple(ids[at : at + width]) for at in range(0, len(ids), width))
        return [GenerationRequest((prompt,), settings) for prompt in prompts]


def _in_turn(name: str, about: str, requests: list[GenerationRequest]) -> ProbeCheck:
    return ProbeCheck(name, about, in_turn(requests))
