"""The probes, session and validator of a model that generates text from sound."""

from collections.abc import Callable
from dataclasses import replace

from tritonproof.runners.generation import Sound
from tritonproof.tasks.audio import sounds
from tritonproof.tensors import Array
from tritonproof.validation.checks import ProbeCheck
from tritonproof.validation.deployment import in_turn
from tritonproof.validation.generation.deployment import GenerationRequest
from tritonproof.validation.generation.probes import GenerationProbes
from tritonproof.validation.generation.session import GenerationSession
from tritonproof.validation.generation.validator import GenerationValidator

# Where another model's probe has one token, a sound has this many samples.
_SAMPLES_FOR_A_TOKEN = 800


class SpeechProbes(GenerationProbes):
    """Draws made-up sounds. The decoder's vocabulary is reached through forced tokens."""

    def checks(self, in_flight: int) -> list[ProbeCheck]:
        own = {check.name: check for check in super().checks(in_flight)}
        counts = (1, 159, 400, 16_001, self.room - 1, self.room)
        extremes = [self._sound(8000, change) for change in sounds.EXTREMES.values()]
        files = sounds.files_of_every_form(
            self._random, min(0.5, self.room / self._rate), self._rate
        )
        for name, about, prompts in (
            ("lengths", f"sounds of 1 to {self.room} samples", list(map(self._sound, counts))),
            ("values", ", ".join(sounds.EXTREMES), extremes),
            ("preprocessing", ", ".join(files), list(map(Sound.of, files.values()))),
        ):
            requests = [GenerationRequest((prompt,), self._plain) for prompt in prompts]
            own[name] = ProbeCheck(name, about, in_turn(requests))
        return list(own.values())

    def prompt(self, length: int) -> Sound:
        return self._sound(length * _SAMPLES_FOR_A_TOKEN)

    def too_long(self) -> Sound:
        count = (self._task.facts.max_input or 0) + 1
        return Sound.of(
            sounds.saved(sounds.made_up_sound(self._random, count, self._rate), self._rate)
        )

    def _alike(self) -> tuple[Sound, Sound]:
        first = sounds.made_up_sound(self._random, min(12_000, self.room), self._rate)
        other = first.copy()
        other[len(first) // 2 :] = first[::-1][len(first) // 2 :]
        return Sound.of(sounds.saved(first, self._rate)), Sound.of(sounds.saved(other, self._rate))

    def _sweeping(self, ids: list[int]) -> list[GenerationRequest]:
        width = self._context - 1
        pieces = (tuple(ids[at : at + width]) for at in range(0, len(ids), width))
        forced = (replace(self._plain, forced_token_ids=piece) for piece in pieces)
        return [GenerationRequest((self.prompt(8),), settings) for settings in forced]

    @property
    def _rate(self) -> int:
        assert self._task.facts.hearing
        return self._task.facts.hearing.rate

    def _sound(self, count: int, change: Callable[[Array], Array] = lambda same: same) -> Sound:
        samples = sounds.made_up_sound(self._random, min(count, self.room), self._rate)
        return Sound.of(sounds.saved(change(samples), self._rate))


class SpeechSession(GenerationSession):
    """A session whose prompts are sounds."""

    unit = "sound"
    probes_class = SpeechProbes


class SpeechValidator(GenerationValidator):
    """The validator for every task whose `kind` is "speech"."""

    session_class = SpeechSession
