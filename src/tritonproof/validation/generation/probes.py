"""Seeded requests beyond any data. Nothing here runs a model."""

from dataclasses import replace
from typing import Any

import numpy as np

from tritonproof.runners.generation import EngineFeatures, Prompt
from tritonproof.tasks.generation.task import GenerationTask
from tritonproof.tasks.sample_text import random_text
from tritonproof.validation.checks import ProbeCheck
from tritonproof.validation.deployment import Round, in_turn
from tritonproof.validation.generation.deployment import GenerationRequest

_LENGTHS = (1, 2, 7, 8, 9, 33, 129, 257)
# Past the 256 positions at which tables are often frozen.
_LONG_DECODE = 270
_SWEEP_LENGTH = 128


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

    def checks(self, in_flight: int) -> list[ProbeCheck]:
        """Return the checks that are nothing but requests."""
        task = self._task
        request = self._request
        longest = min(task.longest_prompt, task.options.long_prompt_tokens or 64)
        lengths = sorted({min(length, longest) for length in (*_LENGTHS, longest)})
        unequal = tuple(self.prompt(length) for length in (17, 1, 60, 5, 33, 18))
        first: Any = self.prompt(12)
        alike = [
            GenerationRequest((p,), self._plain) for p in (first, first[:-2] + self.prompt(12)[-2:])
        ]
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
        ]

    def _sampling(self) -> ProbeCheck:
        """One prompt under four seeds, and then under the first again."""
        warm = {"temperature": 0.9, "top_k": 12, "top_p": 0.8, "prompt_logprobs": False}
        request = self._request(9, repetition_penalty=1.0, no_repeat_ngram_size=0, **warm)
        seeded = [
            replace(request, settings=replace(request.settings, seed=n)) for n in (0, 1, 2, 3, 0)
        ]
        about = "samples vary, and stay inside top-k and top-p"
        return ProbeCheck("sampling", about, [Round(seeded)])

    def prompt(self, length: int) -> Prompt:
        """Return a random prompt of at most that many tokens."""
        task = self._task
        length = min(length, task.longest_prompt)
        if self._features.token_prompts:
            return self.ids(length)
        words = random_text(length, self._random).split()
        while len(words) > 1 and (size := len(task.encode(" ".join(words)))) > length:
            words = words[: max(len(words) * length // size, 1)]
        return " ".join(words)

    def ids(self, count: int) -> tuple[int, ...]:
        """Return random token ids from the whole vocabulary."""
        return tuple(self._random.integers(self._task.facts.vocabulary, size=count).tolist())

    def _request(self, length: int, **changes: object) -> GenerationRequest:
        return GenerationRequest((self.prompt(length),), self._plain.changed(changes))

    def _long_decode(self) -> ProbeCheck:
        can_force = self._features.forced_tokens
        count = min(_LONG_DECODE if can_force else 96, max(self._task.facts.context - 16, 1))
        forced = {"forced_token_ids": self.ids(count)} if can_force else {"max_new_tokens": count}
        about = f"up to {count} cached steps, against one pass with no cache"
        return _in_turn(
            "long-decode",
            about,
            [self._request(min(8, self._task.facts.context - count), **forced)],
        )

    def _vocabulary(self) -> ProbeCheck:
        task = self._task
        total = task.facts.vocabulary
        count = task.options.probed_token_ids
        if not (self._features.token_prompts and count):
            return ProbeCheck("vocabulary", "no token ids are sent", [])
        ends = [*range(min(count // 8, total)), *range(max(total - count // 8, 0), total)]
        ids = list(dict.fromkeys([*ends, *self._random.permutation(total).tolist()]))[:count]
        ids = self._random.permutation(ids).tolist()
        width = min(_SWEEP_LENGTH, task.longest_prompt)
        settings = replace(self._plain, max_new_tokens=1)
        requests = [
            GenerationRequest((tuple(ids[n : n + width]),), settings)
            for n in range(0, len(ids), width)
        ]
        return _in_turn(
            "vocabulary", f"{len(ids):,} of {total:,} token ids, both ends included", requests
        )


def _in_turn(name: str, about: str, requests: list[GenerationRequest]) -> ProbeCheck:
    return ProbeCheck(name, about, in_turn(requests))
