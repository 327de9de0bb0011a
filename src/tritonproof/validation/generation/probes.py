"""Seeded requests beyond any data. Nothing here runs a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tritonproof.decoding.settings import Settings
from tritonproof.runners.generation import Prompt
from tritonproof.tasks.generation.task import GenerationTask
from tritonproof.tasks.sample_text import random_text

_LENGTHS = (1, 2, 7, 8, 9, 33, 129, 257)
# Past the 256 positions at which tables are often frozen.
_LONG_DECODE = 270
_SWEEP_LENGTH = 128


@dataclass(frozen=True)
class Ask:
    prompts: tuple[Prompt, ...]
    settings: Settings


@dataclass(frozen=True)
class Check:
    name: str
    about: str
    # The requests of one round are in flight together.
    rounds: Sequence[Sequence[Ask]]


class Prober:
    def __init__(self, task: GenerationTask, seed: int, ours: bool) -> None:
        """Another engine gets text, since not all take token ids, and no forced tokens."""
        self._task = task
        self._ours = ours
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

    def checks(self, in_flight: int) -> list[Check]:
        task, ask = self._task, self._ask
        longest = min(task.longest_prompt, task.options.long_prompt_tokens or 64)
        lengths = sorted({min(length, longest) for length in (*_LENGTHS, longest)})
        unequal = tuple(self.prompt(length) for length in (17, 1, 60, 5, 33, 18))
        first = self.prompt(12)
        alike = [Ask((p,), self._plain) for p in (first, first[:-2] + self.prompt(12)[-2:])]  # type: ignore[operator]
        varied_batch = [
            ask(4 + 3 * n, max_new_tokens=1 + n % self._plain.max_new_tokens) for n in range(8)
        ]
        return [
            _in_turn(
                "lengths",
                f"prompts of 1 to {longest} tokens",
                [ask(n, max_new_tokens=min(2, self._plain.max_new_tokens)) for n in lengths],
            ),
            _in_turn(
                "padding",
                "unequal prompts in one batch, each held to the reference on it alone",
                [Ask(unequal, self._plain)],
            ),
            _in_turn(
                "repeats",
                "two prompts that start alike, as A A B B A A",
                [alike[n] for n in (0, 0, 1, 1, 0, 0)],
            ),
            self._long_decode(),
            Check(
                "concurrency",
                f"up to {min(in_flight, 8)} distinct requests at once",
                [varied_batch[n : n + in_flight] for n in range(0, 8, in_flight)] * (in_flight > 1),
            ),
            self._vocabulary(),
        ]

    def sampling(self) -> list[Ask]:
        """One prompt under four seeds, and then under the first again."""
        warm = {"temperature": 0.9, "top_k": 12, "top_p": 0.8, "prompt_logprobs": False}
        ask = self._ask(9, repetition_penalty=1.0, no_repeat_ngram_size=0, **warm)
        return [replace(ask, settings=replace(ask.settings, seed=n)) for n in (0, 1, 2, 3, 0)]

    def prompt(self, length: int) -> Prompt:
        task, length = self._task, min(length, self._task.longest_prompt)
        if self._ours:
            return self.ids(length)
        words = random_text(length, self._random).split()
        while len(words) > 1 and (size := len(task.encode(" ".join(words)))) > length:
            words = words[: max(len(words) * length // size, 1)]
        return " ".join(words)

    def ids(self, count: int) -> tuple[int, ...]:
        return tuple(self._random.integers(self._task.facts.vocabulary, size=count).tolist())

    def _ask(self, length: int, **changes: object) -> Ask:
        return Ask((self.prompt(length),), self._plain.changed(changes))

    def _long_decode(self) -> Check:
        count = min(_LONG_DECODE if self._ours else 96, max(self._task.facts.context - 16, 1))
        forced = {"forced_token_ids": self.ids(count)} if self._ours else {"max_new_tokens": count}
        about = f"up to {count} cached steps, against one pass with no cache"
        return _in_turn(
            "long-decode", about, [self._ask(min(8, self._task.facts.context - count), **forced)]
        )

    def _vocabulary(self) -> Check:
        task = self._task
        total, count = task.facts.vocabulary, task.options.probed_token_ids
        if not (self._ours and count):
            return Check("vocabulary", "no token ids are sent", [])
        ends = [*range(min(count // 8, total)), *range(max(total - count // 8, 0), total)]
        ids = list(dict.fromkeys([*ends, *self._random.permutation(total).tolist()]))[:count]
        ids, width = self._random.permutation(ids).tolist(), min(_SWEEP_LENGTH, task.longest_prompt)
        settings = replace(self._plain, max_new_tokens=1)
        asks = [Ask((tuple(ids[n : n + width]),), settings) for n in range(0, len(ids), width)]
        return _in_turn(
            "vocabulary", f"{len(ids):,} of {total:,} token ids, both ends included", asks
        )


def _in_turn(name: str, about: str, asks: Sequence[Ask]) -> Check:
    return Check(name, about, [[ask] for ask in asks])
