"""A deployment that takes audio files or plain samples, where the reference prepares them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, LENGTH, Port
from tritonproof.errors import RequestFailed
from tritonproof.tasks.audio import sound_examples, sounds
from tritonproof.tasks.audio.extractor import Extractor
from tritonproof.tasks.audio.sound_probes import SoundSpace
from tritonproof.tasks.audio.sounds import AUDIO
from tritonproof.tasks.codec import (
    BatchTraits,
    EncodedRow,
    InputSpace,
    Probe,
    Random,
    one_of,
)
from tritonproof.tasks.edits.base import Ask, Editor
from tritonproof.tasks.edits.sounds import SoundEditor
from tritonproof.tasks.media_codec import MediaCodec, file_port
from tritonproof.tensors import FLOAT_TYPES, Array, Arrays, Signature

# In seconds, for the probes of each form of file that are made from an example.
_LONGEST_FILE = 4


def sound_ports(offered: Signature, extractor: Extractor) -> list[Port]:
    """Return the port of a deployment that takes files or plain samples. Else none."""
    required = [info for info in offered.inputs if not info.optional]
    if len(required) != 1 or required[0].name == extractor.name:
        return []
    [info] = required
    if info.datatype in ("BYTES", "UINT8"):
        return [file_port(AUDIO, info)]
    # A renamed input looks the same, unless the model takes no samples or the answer is text.
    gives_text = any(each.datatype == "BYTES" for each in offered.outputs)
    takes_samples = info.datatype in FLOAT_TYPES and len(info.shape) <= 2
    if takes_samples and (gives_text or len(extractor.axes) > 2):
        return [Port(AUDIO, "float", axes=(BATCH, LENGTH), served=info.name)]
    return []


@dataclass
class SoundCodec(MediaCodec):
    """Sends each example's file as it is, or its samples at the model's rate."""

    rate: int
    # None for a reference that prepares sounds itself.
    extractor: Extractor | None

    def encode(self, examples: Sequence[Any]) -> list[EncodedRow]:
        rate = self.rate
        rows = []
        for number, example in enumerate(examples):
            # It is read in any case, so that a broken file is named.
            samples = sound_examples.samples_of(example, rate)
            row = self._row(sound_examples.file_of(example, rate) if self.takes_files else samples)
            rows.append(EncodedRow(number, len(samples), row))
        return rows

    def space(self, random: Random) -> InputSpace:
        return self.space_like((), random)

    def space_like(self, requests: Sequence[Arrays], random: Random) -> InputSpace:
        rate = self.rate
        heard = list(map(self._first_sound, requests))
        files = {}
        if self.takes_files:
            own = one_of(heard, random)[: _LONGEST_FILE * rate] if heard else None
            files = sounds.files_of_every_form(random, 0.3, rate, own)
        probes = [
            Probe(label, self.request([content]))
            for label, content in files.items()
            if not sounds.describe_file(content, rate)[1] & set(self.limits.exclude)
        ]
        fixed = self.capacity.fixed_length
        return SoundSpace(
            self.request, rate, self.capacity, self.limits, random, fixed, probes, heard=heard
        )

    def editors(self, requests: Sequence[Arrays], ask: Ask, random: Random) -> Sequence[Editor]:
        rate = self.rate

        def write(_: Arrays, samples: Array) -> Arrays | None:
            return self.request([samples]) if self.limits.allow(len(samples)) else None

        def write_at_rate(other: int, request: Arrays) -> Arrays:
            samples = sounds.resampled(self._first_sound(request), rate, other)
            return self.request([sounds.saved(samples, other)])

        may_resample = self.takes_files and "resampled" not in self.limits.exclude
        is_free = not self.capacity.fixed_length
        return [
            SoundEditor(
                self._first_sound,
                write,
                rate,
                random,
                is_free,
                write_at_rate if may_resample else None,
            )
        ]

    def _first_sound(self, request: Arrays) -> Array:
        if not self.takes_files:
            return request[AUDIO][0]
        return sounds.read_sound(self._files_in(request)[0], self.rate)

    def traits(self, inputs: Arrays) -> BatchTraits:
        rows = inputs[AUDIO]
        if not self.takes_files:
            return BatchTraits(len(rows), rows.shape[1], unit="samples")
        files = self._files_in(inputs)
        try:
            described = [sounds.describe_file(file, self.rate) for file in files]
        except RuntimeError:
            return BatchTraits(len(rows), 1, unit="samples")
        lengths, kinds = zip(*described, strict=True)
        return BatchTraits(len(rows), max(lengths), unit="samples", kinds=frozenset().union(*kinds))

    def shortened(self, inputs: Arrays, length: int) -> Arrays | None:
        if self.capacity.fixed_length:
            return None
        return self.request([samples[:length] for samples in self._sounds_in(inputs)])

    def is_approximate(self, inputs: Arrays) -> bool:
        return self.resampling_is_free and "resampled" in self.traits(inputs).kinds

    def compare_prepared(self, inputs: Arrays, tensors: Arrays) -> dict[str, str | None]:
        assert self.extractor
        heard, rows = self._prepared(inputs)
        right = rows[0][self.extractor.name]
        mistakes = {
            "does not normalise the samples": heard[0],
            "leaves the samples as 16-bit integers": heard[0] * 32768,
        }
        found: dict[str, str | None] = {}
        for name, array in tensors.items():
            if array.dtype.kind != "f" or array.ndim != right.ndim + 1:
                continue
            if _is_close(array[0], right):
                found[name] = None
            elif array[0].shape == right.shape:
                known = (words for words, values in mistakes.items() if _is_close(array[0], values))
                found[name] = next(known, "gives other values than the model's feature extractor")
            elif right.ndim == 1 and name == self.extractor.name:
                found[name] = f"gives {array.shape[1]} samples, and not {len(right)}"
        return found

    def _sounds_in(self, inputs: Arrays) -> list[Array]:
        if not self.takes_files:
            return list(inputs[AUDIO])
        try:
            return [sounds.read_sound(file, self.rate) for file in self._files_in(inputs)]
        except ValueError as error:
            raise RequestFailed(str(error)) from error

    def _prepared(self, inputs: Arrays) -> tuple[list[Array], list[Arrays]]:
        assert self.extractor
        heard = self._sounds_in(inputs)
        try:
            batches = [self.extractor.inputs([samples]) for samples in heard]
        except ValueError as error:
            raise RequestFailed(str(error)) from error
        return heard, [{name: array[0] for name, array in each.items()} for each in batches]

    def _as_file(self, item: Any) -> bytes:
        return sounds.saved(item, self.rate)

    def _as_array(self, item: Any) -> Array:
        return fitted(item, self.capacity.fixed_length).astype(np.float32)


def fitted(samples: Array, length: int | None) -> Array:
    """Cut a sound to `length`, or add silence to it."""
    return np.pad(samples[:length], (0, max(length - len(samples), 0))) if length else samples


def _is_close(got: Array, want: Array) -> bool:
    share = 4e-3 if got.dtype == np.float16 or want.ndim > 1 else 1e-5
    return got.shape == want.shape and np.abs(got - want).max() <= share * np.abs(want).max()
