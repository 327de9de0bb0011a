"""A model's own way from samples to its input, and a script that does the same with NumPy alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, LENGTH
from tritonproof.errors import InputError
from tritonproof.processing.audio import FilterBank, LogMel, NormalisedSamples, PrepareSound
from tritonproof.tasks.audio.sounds import MAX_SECONDS, made_up_sound
from tritonproof.tensors import Array, Arrays

MASK = "attention_mask"
# A spectrogram is a logarithm, which magnifies the rounding of its quietest bands.
_SCRIPT_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Extractor:
    """Prepares sounds with the model's feature extractor."""

    own: Any
    # Whether the model is told which part of a row is padding.
    masks: bool

    @property
    def rate(self) -> int:
        return int(self.own.sampling_rate)

    @property
    def name(self) -> str:
        """The model's name for its input."""
        return str(self.own.model_input_names[0])

    @cached_property
    def axes(self) -> tuple[str | int, ...]:
        """The axes of that input. One is named as the length if it follows the sound's."""
        short, long = (self.inputs([np.ones(n, np.float32)])[self.name] for n in (4000, 8000))
        pairs = zip(short.shape[1:], long.shape[1:], strict=True)
        return (BATCH, *(one if one == other else LENGTH for one, other in pairs))

    def inputs(self, sounds: Sequence[Array]) -> Arrays:
        """Return the model's inputs for these sounds, padded to the longest."""
        is_ragged = len({len(each) for each in sounds}) > 1
        made = self.own(
            [np.ascontiguousarray(each, np.float32) for each in sounds],
            sampling_rate=self.rate,
            return_tensors="np",
            return_attention_mask=self.masks,
            **({"padding": True} if is_ragged and self.masks else {}),
        )
        mask = {MASK: np.asarray(made[MASK], np.int64)} if self.masks else {}
        return {self.name: np.asarray(made[self.name], np.float32)} | mask

    def script(self) -> PrepareSound:
        """Return the first script that gives this extractor's values, or raise InputError."""
        random = np.random.default_rng(0)
        sounds = [made_up_sound(random, count, self.rate) for count in (3001, 12_345)]
        wanted = [self.inputs([sound])[self.name][0] for sound in sounds]
        for script in self._candidates():
            pairs = zip(map(script.features, sounds), wanted, strict=True)
            if all(
                a.shape == b.shape and np.abs(a - b).max() < _SCRIPT_TOLERANCE for a, b in pairs
            ):
                return script
        raise InputError(
            f"No script without transformers is known to match {type(self.own).__name__}. "
            "Leave out --interface raw."
        )

    def _candidates(self) -> Iterator[PrepareSound]:
        own, rate, name = self.own, self.rate, self.name
        yield PrepareSound(rate, MAX_SECONDS, name)
        yield NormalisedSamples(rate, MAX_SECONDS, name)
        filters = np.asarray(getattr(own, "mel_filters", [])).tolist()
        if filters and hasattr(own, "n_samples"):
            yield LogMel(rate, MAX_SECONDS, name, filters, own.hop_length, own.n_samples)
        if filters and hasattr(own, "num_mel_bins") and hasattr(own, "mean"):
            mean, deviation = (own.mean, 2 * own.std) if own.do_normalize else (0.0, 1.0)
            yield FilterBank(rate, MAX_SECONDS, name, filters, own.max_length, mean, deviation)
