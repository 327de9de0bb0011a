"""Draws seeded requests that go beyond any data. Nothing here runs a model."""

from bisect import bisect_right
from dataclasses import replace
from typing import cast

from tritonproof.core.check_names import CheckName
from tritonproof.core.generation import GenerationRequest
from tritonproof.core.rounds import Round, in_turn
from tritonproof.decoding.settings import Settings
from tritonproof.tasks.generation.prompts import PromptSpace
from tritonproof.validation.checks import ProbeCheck

_LENGTHS = (1, 2, 7, 8, 9, 33, 129, 257)
# This goes past the 256 positions at which tables are often frozen.
_LONG_DECODE = 270
# An engine that cannot be forced is asked for fewer steps, since its text must be followed.
_TEXT_DECODE = 96
# The longest probe when long prompts are left out.
_SHORT_PROMPT = 64
# Unless the user sets a length, probes go this far to pass a threshold, which covers one at 8,192.
_FARTHEST_THRESHOLD = 8704
# A decode starts this many tokens before a threshold, and goes as many past it.
CROSSING = 4
# The length of the prompt that shares a request with one past a threshold.
SHORT_PARTNER = 9
# Caches of prompts keep blocks of 16 to 256 tokens. These end on and just past one.
_SHARED_LENGTHS = (16, 33, 64, 129, 256)
_OWN_ENDING = 12


class GenerationProbes:
    """Makes requests of the prompts that one space draws."""

    def __init__(self, space: PromptSpace) -> None:
        self.space = space
        self._task = task = space.task
        self._features = space.features
        self._context = space.context
        self._plain = replace(
            task.settings,
            max_new_tokens=min(8, task.settings.max_new_tokens),
            min_new_tokens=0,
            temperature=0.0,
            num_beams=1,
            stop=(),
            logprobs=task.probing.top_logprobs,
            prompt_logprobs=True,
        )
        self._longest = min(space.room, task.probing.long_prompt_tokens or _SHORT_PROMPT)
        self._farthest = self._longest
        if not task.probing.length_is_set:
            self._farthest = min(space.room, _FARTHEST_THRESHOLD)
        named = [n for n in task.probing.thresholds if n < task.facts.context]
        # The lengths at which the model computes differently: those probed, and those out of reach.
        self.thresholds = [n for n in named if n < self._farthest]
        self.unprobed_thresholds = [n for n in named if n >= self._farthest]

    @property
    def short_settings(self) -> Settings:
        """The settings for a few greedy tokens. A script has only its own."""
        if not self._features.takes_settings:
            return self._task.greedy
        return replace(self._plain, prompt_logprobs=False)

    @property
    def longest(self) -> int:
        """The most tokens that a probe holds, leaving aside a short answer."""
        return max([self._longest, _TEXT_DECODE + 8, *map(self._past, self.thresholds)])

    def checks(self, in_flight: int) -> list[ProbeCheck]:
        """Return the checks that are nothing but requests."""
        request = self._request
        longest = self._longest
        lengths = sorted({min(length, longest) for length in (*_LENGTHS, longest)})
        unequal = tuple(self.space.prompt(length) for length in (17, 1, 60, 5, 33, 18))
        alike = [GenerationRequest((prompt,), self._plain) for prompt in self.space.alike()]
        burst = [
            request(4 + 3 * n, max_new_tokens=1 + n % self._plain.max_new_tokens) for n in range(8)
        ]
        bursts = [Round.together(burst[n : n + in_flight]) for n in range(0, 8, in_flight)]
        checks = [
            _in_turn(
                CheckName.LENGTHS,
                f"prompts of 1 to {longest} tokens",
                [request(n, max_new_tokens=min(2, self._plain.max_new_tokens)) for n in lengths],
            ),
            _in_turn(
                CheckName.PADDING,
                "unequal prompts in one batch, each held to the reference on it alone",
                [GenerationRequest(unequal, self._plain)],
            ),
            _in_turn(
                CheckName.REPEATS,
                "two prompts that start alike, as A A B B A A",
                [alike[n] for n in (0, 0, 1, 1, 0, 0)],
            ),
            self._long_decode(),
            ProbeCheck(
                CheckName.CONCURRENCY,
                f"up to {min(in_flight, 8)} distinct requests at once",
                bursts if in_flight > 1 else [],
            ),
            self._vocabulary(),
            self._sampling(),
        ]
        if self._task.prompts.has_token_ids:
            checks.append(self._prefixes())
        # What an engine keeps of earlier prompts is at its stalest before it has met many.
        checks.sort(key=lambda check: check.name not in (CheckName.REPEATS, CheckName.PREFIXES))
        if self.thresholds:
            checks.append(self._across_thresholds())
        by_name = {check.name: check for check in checks}
        for name, (about, prompts) in self.space.own_probes().items():
            requests = [GenerationRequest((prompt,), self._plain) for prompt in prompts]
            by_name[name] = _in_turn(name, about, requests)
        if self._features.takes_settings:
            return list(by_name.values())
        return [self._with_own_settings(check) for check in by_name.values()]

    def _with_own_settings(self, check: ProbeCheck) -> ProbeCheck:
        """A script answers every prompt in full, whatever a probe would rather ask for."""
        rounds = [
            replace(each, requests=[replace(r, settings=self._task.greedy) for r in each.requests])
            for each in check.rounds
        ]
        return replace(check, rounds=rounds)

    def _request(self, length: int, **changes: object) -> GenerationRequest:
        return GenerationRequest((self.space.prompt(length),), self._plain.changed(changes))

    def _decoding(self, count: int) -> dict[str, object]:
        """Return the settings for that many steps, which no end token cuts short if it can be."""
        if self._features.forced_tokens:
            return {"forced_token_ids": self.space.ids(count)}
        return {"max_new_tokens": count}

    def _sampling(self) -> ProbeCheck:
        """Send one prompt under four seeds, and then under the first again."""
        warm = {"temperature": 0.9, "top_k": 12, "top_p": 0.8, "prompt_logprobs": False}
        warm = {key: value for key, value in warm.items() if key not in self._features.lacks}
        if "temperature" not in warm:
            return ProbeCheck(CheckName.SAMPLING, "the engine takes no temperature", [])
        request = self._request(9, repetition_penalty=1.0, no_repeat_ngram_size=0, **warm)
        seeded = [
            replace(request, settings=replace(request.settings, seed=n)) for n in (0, 1, 2, 3, 0)
        ]
        bounds = " and ".join(key.replace("_", "-") for key in ("top_k", "top_p") if key in warm)
        about = f"samples vary, and stay inside {bounds}" if bounds else "samples vary"
        return ProbeCheck(CheckName.SAMPLING, about, [Round(seeded)])

    def _prefixes(self) -> ProbeCheck:
        """A cache may take a block for one that only starts or ends alike, or keep a stale one."""
        length = min(_SHARED_LENGTHS[-1] + _OWN_ENDING, self._longest)
        # Ids are cut and joined as text is.
        first, other = (cast(str, self.space.prompt(length)) for _ in range(2))

        def tokens_before(end: int) -> int:
            return len(self._task.encode(first[:end]))

        def start(tokens: int) -> str:
            too_far = bisect_right(range(len(first)), tokens, lo=2, key=tokens_before)
            return first[: too_far - 1]

        shared = [start(tokens) for tokens in _SHARED_LENGTHS if tokens + _OWN_ENDING <= length]
        ending = other[-len(other) * _OWN_ENDING // length :]
        prompts = [first, *(each + ending for each in shared), *shared[-1:]]
        prompts += [ending + first[len(ending) :], first, *(each + ending for each in shared[-1:])]
        # Engines pass their cache by when they are asked to score the prompt.
        settings = replace(
            self._plain, prompt_logprobs=False, max_new_tokens=min(4, self._plain.max_new_tokens)
        )
        fitting = (each for each in prompts if len(self._task.encode(each)) <= self.space.room)
        about = f"prompts of up to {length} tokens that start or end alike, and are sent again"
        return _in_turn(
            CheckName.PREFIXES, about, [GenerationRequest((each,), settings) for each in fitting]
        )

    def _long_decode(self) -> ProbeCheck:
        count = _LONG_DECODE if self._features.forced_tokens else _TEXT_DECODE
        count = min(count, max(self._context - 16, 1))
        steps = self._decoding(count)
        about = f"up to {count} cached steps, against one pass with no cache"
        return _in_turn(
            CheckName.LONG_DECODE, about, [self._request(min(8, self._context - count), **steps)]
        )

    def _past(self, threshold: int) -> int:
        """A window that is ignored shows more with each token that should have left it."""
        return min(threshold + threshold // 16 + 2 * CROSSING, self._farthest)

    def _across_thresholds(self) -> ProbeCheck:
        requests = []
        for threshold in self.thresholds:
            # The logprobs of a whole long prompt would take gigabytes on both sides.
            whole = self._past(threshold) <= self._longest
            start = max(threshold - CROSSING, 1)
            steps = self._decoding(min(2 * CROSSING + 1, self._context - start))
            requests.append(self._request(start, prompt_logprobs=whole, **steps))
            # A short prompt goes with the long one, since a batch may switch as a whole.
            pair = (
                self.space.prompt(self._past(threshold)),
                self.space.prompt(min(SHORT_PARTNER, threshold)),
            )
            requests.append(GenerationRequest(pair, replace(self._plain, prompt_logprobs=whole)))
        lengths = ", ".join(f"{threshold:,}" for threshold in self.thresholds)
        about = f"a prompt past, and a decode across, each length that the config names ({lengths})"
        return _in_turn(CheckName.THRESHOLDS, about, requests)

    def _vocabulary(self) -> ProbeCheck:
        task = self._task
        total = task.facts.vocabulary
        count = task.probing.probed_token_ids
        if not (self._features.token_prompts and count):
            return ProbeCheck(CheckName.VOCABULARY, "no token ids are sent", [])
        ends = [*range(min(count // 8, total)), *range(max(total - count // 8, 0), total)]
        ids = list(dict.fromkeys([*ends, *self.space.random.permutation(total).tolist()]))[:count]
        requests = self.space.carrying(self.space.random.permutation(ids).tolist(), self._plain)
        return _in_turn(
            CheckName.VOCABULARY,
            f"{len(ids):,} of {total:,} token ids, both ends included",
            requests,
        )


def _in_turn(name: CheckName, about: str, requests: list[GenerationRequest]) -> ProbeCheck:
    return ProbeCheck(name, about, in_turn(requests))
