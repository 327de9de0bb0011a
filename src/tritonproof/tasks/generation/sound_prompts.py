"""Made-up sounds, as the prompts of a model that generates text from sound."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from tritonproof.core.check_names import CheckName
from tritonproof.core.generation import GenerationRequest, Prompt, Sound
from tritonproof.decoding.settings import Settings
from tritonproof.tasks.audio import sounds
from tritonproof.tasks.generation.prompts import PromptSpace
from tritonproof.tensors import Array

# Where another model's probe has one token, a sound has this many samples.
_SAMPLES_FOR_A_TOKEN = 800


class SoundPrompts(PromptSpace):
    """Draws sounds. The decoder's vocabulary is reached through forced tokens."""

    noun = "sound"
    unit = "samples"
    has_token_ids = False

    def prompt(self, length: int) -> Sound:
        return self._sound(length * _SAMPLES_FOR_A_TOKEN)

    def alike(self) -> tuple[Sound, Sound]:
        first = sounds.made_up_sound(self.random, min(12_000, self.room), self._rate)
        other = first.copy()
        other[len(first) // 2 :] = first[::-1][len(first) // 2 :]
        return self._saved(first), self._saved(other)

    def too_long(self) -> Sound:
        count = (self.task.facts.max_input or 0) + 1
        return self._saved(sounds.made_up_sound(self.random, count, self._rate))

    def carrying(self, ids: list[int], settings: Settings) -> list[GenerationRequest]:
        width = self.context - 1
        pieces = (tuple(ids[at : at + width]) for at in range(0, len(ids), width))
        forced = (replace(settings, forced_token_ids=piece) for piece in pieces)
        return [GenerationRequest((self.prompt(8),), each) for each in forced]

    def own_probes(self) -> Mapping[CheckName, tuple[str, list[Prompt]]]:
        extremes: list[Prompt] = [self._sound(8000, each) for each in sounds.EXTREMES.values()]
        seconds = min(0.5, self.room / self._rate)
        files = sounds.files_of_every_form(self.random, seconds, self._rate)
        counts = (1, 159, 400, 16_001, self.room - 1, self.room)
        lengths: list[Prompt] = [self._sound(count) for count in counts]
        return {
            CheckName.LENGTHS: (f"sounds of 1 to {self.room} samples", lengths),
            CheckName.VALUES: (", ".join(sounds.EXTREMES), extremes),
            CheckName.PREPROCESSING: (", ".join(files), [Sound.of(f) for f in files.values()]),
        }

    @property
    def _rate(self) -> int:
        assert self.task.facts.audio
        return self.task.facts.audio.rate

    def _sound(self, count: int, change: Callable[[Array], Array] = lambda same: same) -> Sound:
        samples = sounds.made_up_sound(self.random, min(count, self.room), self._rate)
        return self._saved(change(samples))

    def _saved(self, samples: Array) -> Sound:
        return Sound.of(sounds.saved(samples, self._rate))
