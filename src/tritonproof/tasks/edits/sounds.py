"""Edits of a sound: its duration, its loudness, and the rate of its file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tritonproof.core.constants import shown_number
from tritonproof.tasks.audio.sounds import EXTREMES, LONG_SECONDS, MAX_SECONDS, lengthened
from tritonproof.tasks.codec import Random, one_of
from tritonproof.tasks.edits.base import Edit, Editor, Measure, Request
from tritonproof.tensors import Array

# Speech models see frames of 400 samples.
_FEWEST_SAMPLES = 400
_RATES = range(4000, 192_001)
_QUIETEST = 1e-4
_LEAST_SWING = 0.05
_BYTES_IN_A_SAMPLE = 2
_CHANGES = {
    label: EXTREMES[label]
    for label in ("clipping", "an offset from zero", "silence after the sound")
}


@dataclass(frozen=True)
class SoundEditor(Editor):
    """Edits the sound in a request's first row."""

    read: Callable[[Request], Array]
    write: Callable[[Request, Array], Request | None]
    rate: int
    # None where the plain requests are made up, and so are not worth varying.
    random: Random | None
    has_free_length: bool
    # Gives a request whose file has another rate, where files are sent.
    write_at_rate: Callable[[int, Request], Request | None] | None = None
    # True for a reference with no task, whose other probes know nothing of sound.
    is_guess: bool = False

    def measures(self) -> Sequence[Measure]:
        if not self.has_free_length:
            return ()
        usual, most = (seconds * self.rate for seconds in (LONG_SECONDS[-1], MAX_SECONDS))
        return [
            Measure("samples", self._with_samples, _FEWEST_SAMPLES, usual, most, 0, self.is_guess)
        ]

    def for_size(self, size: float) -> Iterator[Edit]:
        for samples in self.measures():
            yield from samples.around(size)
            yield from samples.around(round(size * self.rate))
            yield from samples.around(round(size * self.rate / 1000), rank=1)
            if self.write_at_rate:
                yield from samples.around(size // _BYTES_IN_A_SAMPLE, rank=1)

    def for_value(self, value: float) -> Iterator[Edit]:
        if self.write_at_rate and isinstance(value, int) and value in _RATES:
            for rate in (value, value * 3 // 4, value * 3 // 2):
                phrase = f"a file at {rate:,} Hz"
                yield Edit(phrase, partial(self.write_at_rate, rate), 1, self.is_guess)
        for peak in (value * 0.7, value * 1.05, value * 3):
            if _QUIETEST <= peak <= 1:
                phrase = f"a sound whose peak is {shown_number(peak)}"
                yield Edit(phrase, partial(self._with_peak, peak), 1)

    def absences(self) -> Iterator[Edit]:
        if self.is_guess:
            yield Edit("silence", partial(self._with_peak, 0), optional=True, kind="empty")

    def variations(self) -> Iterator[Edit]:
        if self.random is None:
            return
        label, change = one_of(list(_CHANGES.items()), self.random)
        yield Edit(label, partial(self._changed, change))
        if self.is_guess:
            for samples in self.measures():
                yield from (samples.at(seconds * self.rate) for seconds in LONG_SECONDS)

    def _with_samples(self, count: int, request: Request) -> Request | None:
        return self.write(request, lengthened(self.read(request), count))

    def _changed(self, change: Callable[[Array], Array], request: Request) -> Request | None:
        samples = change(self.read(request))
        # Once a nearly constant sound is normalised, little but rounding is left of it.
        is_flat = samples.std() < _LEAST_SWING * abs(samples.mean())
        return None if is_flat else self.write(request, samples)

    def _with_peak(self, peak: float, request: Request) -> Request | None:
        samples = self.read(request)
        return self.write(request, samples * (peak / (np.abs(samples).max() or 1)))
