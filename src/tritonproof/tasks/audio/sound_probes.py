"""Probes for a model that takes sound, whether as its own input, as samples or as files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.core.reference import Bounds
from tritonproof.spec import Limits
from tritonproof.tasks.audio.sounds import EXTREMES, LONG_SECONDS, lengthened, made_up_sound
from tritonproof.tasks.codec import InputSpace, Probe, Random, excluded_inputs, one_of
from tritonproof.tensors import Array, Arrays, Capacity

_LONGEST_SECONDS = 10
# Speech models see frames of 400 samples, which start every 160 or 320.
_EDGES = (400, 401, 719, 720, 721, 1999, 8001, 16_000, 16_001, 47_777)
_USUAL_LENGTH = 24


@dataclass(frozen=True)
class SoundSpace(InputSpace):
    """Most probes last a fifth of a second, to save time. A few go past a minute."""

    # From sounds at the model's rate to the request that carries them.
    request: Callable[[Sequence[Array]], Arrays]
    rate: int
    capacity: Capacity
    limits: Limits
    random: Random
    # The length of every request, where the model or the deployment fixes it.
    fixed_length: int | None
    files: Sequence[Probe] = ()
    # Whether sounds of unlike length may share a request.
    mixes_lengths: bool = False
    steerable: Bounds | None = None
    # The user's sounds, which are cut up in place of made-up ones.
    heard: Sequence[Array] = ()

    @property
    def max_length(self) -> int:
        return self.fixed_length or self._longest

    @property
    def longest_accepted(self) -> int | None:
        return self.fixed_length

    @property
    def bounds(self) -> Bounds | None:
        return self.steerable

    @property
    def gaps(self) -> Sequence[str]:
        return excluded_inputs(self.limits.exclude)

    def rows_within(self, length: int, tokens: int) -> int:
        return 1

    def batch(self, rows: int, length: int) -> Arrays:
        count = self._longest if length >= self.max_length else self._samples_for(length)
        return self.request([self._sound(count) for _ in range(self.capacity.rows_for(rows))])

    def shape_probes(self) -> Mapping[CheckName, list[Probe]]:
        counts = sorted({self._within_limits(count) for count in _EDGES})
        if not self.fixed_length:
            counts += [n * self.rate for n in LONG_SECONDS if self.limits.allow(n * self.rate)]
        first = self._sound(self._samples_for(_USUAL_LENGTH))
        other_end = first.copy()
        other_end[len(first) * 3 // 4 :] *= -0.3
        alike = {"a plain sound": first, "another ending": other_end, "backwards": first[::-1]}
        probes = {
            CheckName.LENGTHS: [
                Probe(f"{n} samples", self.request([self._sound(n)])) for n in counts
            ],
            CheckName.LOOK_ALIKES: [
                Probe(label, self.request([each])) for label, each in alike.items()
            ],
        }
        if self.mixes_lengths and self.capacity.max_rows > 1:
            sounds = [self._sound(self._samples_for(length)) for length in (60, 140, 2)]
            unlike = sounds[: self.capacity.max_rows]
            probes[CheckName.PADDING] = [Probe("sounds of unlike length", self.request(unlike))]
        return probes | ({CheckName.PREPROCESSING: list(self.files)} if self.files else {})

    def coverage_probes(self) -> tuple[list[Probe], str]:
        sounds = {label: change(self._sound(self.rate // 2)) for label, change in EXTREMES.items()}
        kept = {k: v for k, v in sounds.items() if v.any() or "empty" not in self.limits.exclude}
        return [Probe(label, self.request([each])) for label, each in kept.items()], ", ".join(kept)

    @property
    def _longest(self) -> int:
        return self.limits.max_length or _LONGEST_SECONDS * self.rate

    def _within_limits(self, count: int) -> int:
        count = max(count, self.limits.min_length)
        return min(count, self.limits.max_length or count)

    def _sound(self, count: int) -> Array:
        count = self._within_limits(count)
        if not self.heard:
            return made_up_sound(self.random, count, self.rate)
        own = one_of(self.heard, self.random)
        starts = self.random.integers(max(len(own) - count, 0) + 1, size=4)
        loudest = max((own[start : start + count] for start in starts), key=np.std)
        return lengthened(loudest, count) * self.random.uniform(0.7, 1)

    def _samples_for(self, length: int) -> int:
        """Turn the length of a probe for text, which counts tokens, into about as many frames."""
        # A word takes longer than a few frames to say.
        return (self.rate if self.heard else 2000) + 50 * length
