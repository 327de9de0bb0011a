"""A deployment that takes audio files or plain samples, where the reference prepares them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.decoding.audio import read_audio
from tritonproof.errors import RequestFailed
from tritonproof.runners import FunctionRunner, Runner
from tritonproof.runners.binding import BATCH, LENGTH, Port
from tritonproof.spec import Limits
from tritonproof.tasks.audio import sounds
from tritonproof.tasks.audio.extractor import Extractor
from tritonproof.tasks.audio.sound_probes import SoundSpace
from tritonproof.tasks.audio.sounds import AUDIO, MAX_SECONDS
from tritonproof.tasks.codec import (
    BatchTraits,
    Codec,
    EncodedRow,
    InputSpace,
    Prediction,
    Probe,
    Random,
)
from tritonproof.tasks.media import Finish, run_on_items
from tritonproof.tensors import FLOAT_TYPES, Array, Arrays, Capacity, Signature, bytes_of

_FILE_BYTES = "bytes"


def sound_ports(offered: Signature, extractor: Extractor) -> list[Port]:
    """Return the port of a deployment that takes files or plain samples. Else none."""
    required = [info for info in offered.inputs if not info.optional]
    if len(required) != 1 or required[0].name == extractor.name:
        return []
    [info] = required
    if info.datatype == "BYTES":
        return [Port(AUDIO, "text", axes=(BATCH,), served=info.name)]
    if info.datatype == "UINT8":
        return [Port(AUDIO, "integer", 255, axes=(BATCH, _FILE_BYTES), served=info.name)]
    # A renamed input looks the same, unless the model takes no samples or the answer is text.
    gives_text = any(each.datatype == "BYTES" for each in offered.outputs)
    takes_samples = info.datatype in FLOAT_TYPES and len(info.shape) <= 2
    if takes_samples and (gives_text or len(extractor.axes) > 2):
        return [Port(AUDIO, "float", axes=(BATCH, LENGTH), served=info.name)]
    return []


@dataclass
class SoundCodec(Codec):
    """Sends each example's file as it is, or its samples at the model's rate."""

    port: Port
    extractor: Extractor
    capacity: Capacity
    limits: Limits
    # Whether the user lets the deployment change a file's rate in a way of its own.
    resampling_is_free: bool
    predict_one: Callable[[Arrays], Prediction]
    finish: Finish
    can_pad: bool = False
    server_pads: bool = False

    def __post_init__(self) -> None:
        # Files of unlike length cannot share an array of bytes.
        if _FILE_BYTES in self.port.axes:
            self.capacity = self.capacity.within(1)

    def request(self, rows: Sequence[Array | bytes]) -> Arrays:
        """Return the request that carries these sounds, or these files' bytes."""
        return self.capacity.fill({AUDIO: np.stack([self._carried(row) for row in rows])})

    def encode(self, examples: Sequence[Any]) -> list[EncodedRow]:
        rate = self.extractor.rate
        rows = []
        for number, example in enumerate(examples):
            # It is read in any case, so that a broken file is named.
            samples = sounds.samples_of(example, rate)
            row = self._carried(sounds.file_of(example, rate) if self._takes_files else samples)
            rows.append(EncodedRow(number, len(samples), {AUDIO: row}))
        return rows

    def predict(
        self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Prediction:
        return self.predict_one(outputs[0])

    def adapt(self, runner: Runner) -> Runner:
        return FunctionRunner(lambda x: run_on_items(runner, *self._prepared(x), self.finish))

    def space(self, random: Random) -> InputSpace:
        rate = self.extractor.rate
        files = sounds.files_of_every_form(random, 0.3, rate) if self._takes_files else {}
        probes = [
            Probe(label, self.request([content]))
            for label, content in files.items()
            if not sounds.describe_file(content, rate)[1] & set(self.limits.exclude)
        ]
        settings = (rate, self.capacity, self.limits, random)
        return SoundSpace(self.request, *settings, False, self.capacity.fixed_length, files=probes)

    def traits(self, inputs: Arrays) -> BatchTraits:
        rows = inputs[AUDIO]
        if not self._takes_files:
            return BatchTraits(len(rows), rows.shape[1], unit="samples")
        try:
            described = [sounds.describe_file(f, self.extractor.rate) for f in self._files(inputs)]
        except RuntimeError:
            return BatchTraits(len(rows), 1, unit="samples")
        lengths, kinds = zip(*described, strict=True)
        return BatchTraits(len(rows), max(lengths), unit="samples", kinds=frozenset().union(*kinds))

    def is_approximate(self, inputs: Arrays) -> bool:
        return self.resampling_is_free and "resampled" in self.traits(inputs).kinds

    def compare_prepared(self, inputs: Arrays, tensors: Arrays) -> dict[str, str | None]:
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

    @property
    def _takes_files(self) -> bool:
        return self.port.kind != "float"

    def _prepared(self, inputs: Arrays) -> tuple[list[Array], list[Arrays]]:
        extractor = self.extractor
        try:
            heard = list(inputs[AUDIO])
            if self._takes_files:
                heard = [read_audio(f, extractor.rate, MAX_SECONDS) for f in self._files(inputs)]
            batches = [extractor.inputs([samples]) for samples in heard]
        except ValueError as error:
            raise RequestFailed(str(error)) from error
        return heard, [{name: array[0] for name, array in each.items()} for each in batches]

    def _files(self, inputs: Arrays) -> list[bytes]:
        if self.port.kind == "text":
            return bytes_of(inputs[AUDIO])
        return [row.astype(np.uint8).tobytes() for row in inputs[AUDIO]]

    def _carried(self, row: Any) -> Array:
        if not self._takes_files:
            return fitted(row, self.capacity.fixed_length).astype(np.float32)
        content = row if isinstance(row, bytes) else sounds.saved(row, self.extractor.rate)
        is_text = self.port.kind == "text"
        return np.array(content, object) if is_text else np.frombuffer(content, np.uint8)


def fitted(samples: Array, length: int | None) -> Array:
    """Cut a sound to `length`, or add silence to it."""
    return np.pad(samples[:length], (0, max(length - len(samples), 0))) if length else samples


def _is_close(got: Array, want: Array) -> bool:
    share = 4e-3 if got.dtype == np.float16 or want.ndim > 1 else 1e-5
    return got.shape == want.shape and np.abs(got - want).max() <= share * np.abs(want).max()
