"""Scripts that turn audio files into a network's input, and CTC logits into a transcript."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..decoding.audio import log_mel, read_audio
from .script import Tensors, text_column


@dataclass
class PrepareSound:
    """Reads each `audio` file at the model's rate. A subclass says what the network takes of it."""

    rate: int
    max_seconds: float
    # The network's name for its input.
    name: str

    def __call__(self, tensors: Tensors) -> Tensors:
        files = tensors["audio"].ravel().tolist()
        sounds = (read_audio(content, self.rate, self.max_seconds) for content in files)
        values = np.stack([self.features(samples) for samples in sounds])
        return {self.name: values, "attention_mask": np.ones(values.shape[:2], np.int64)}

    def features(self, samples: Any) -> Any:
        """Return the network's input for one sound. Here that is the samples as they are."""
        return samples


class NormalisedSamples(PrepareSound):
    """Gives samples with a mean of 0 and a variance of 1, as wav2vec 2.0 takes them."""

    def features(self, samples: Any) -> Any:
        return (samples - samples.mean()) / np.sqrt(samples.var() + np.float32(1e-7))


@dataclass
class LogMel(PrepareSound):
    """Gives Whisper's spectrogram."""

    filters: list[list[float]]
    hop: int
    length: int

    def features(self, samples: Any) -> Any:
        return log_mel(samples, np.array(self.filters), self.hop, self.length)


@dataclass
class FilterBank(PrepareSound):
    """Gives Kaldi's mel energies, as the Audio Spectrogram Transformer takes them."""

    filters: list[list[float]]
    frames: int
    mean: float
    deviation: float

    def features(self, samples: Any) -> Any:
        width, hop = 400, 160
        if len(samples) < width:
            raise ValueError(f"it has fewer than {width} samples")
        frames = sliding_window_view(samples.astype(float), width)[::hop][: self.frames]
        frames = frames - frames.mean(axis=1, keepdims=True)
        emphasised = frames - 0.97 * np.hstack([frames[:, :1], frames[:, :-1]])
        power = np.abs(np.fft.rfft(emphasised * np.hanning(width), 512)) ** 2
        energies = np.log(np.maximum(power @ np.array(self.filters), np.finfo(np.float32).eps))
        whole = np.pad(energies, ((0, self.frames - len(energies)), (0, 0)))
        return ((whole - self.mean) / self.deviation).astype(np.float32)


@dataclass
class Transcribe:
    """Gives the text that each frame's best token spells, with repeats merged."""

    # The text of each token. The blank's is empty, and the word delimiter's is a space.
    spellings: list[str]

    def __call__(self, tensors: Tensors) -> Tensors:
        return {"transcript": text_column(map(self.spell, tensors["logits"].argmax(axis=2)))}

    def spell(self, frames: Any) -> str:
        """Return the text for one sound's best tokens."""
        return "".join(self.spellings[token] for token, _ in groupby(frames)).strip()
