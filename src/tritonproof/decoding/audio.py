"""Read audio files, and turn their samples into the features that speech models take."""

import io
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# This bounds the memory of one file before it is mixed down: an hour of stereo at 32 kHz.
_MAX_VALUES = 230_400_000
_DECADES = 8
# A file of floats may hold the values of 32-bit integers. Far larger ones overflow into NaN, which
# a quantised network spreads to the other rows of its batch.
_LOUDEST = 2.0**32


def read_audio(content: bytes, rate: int, max_seconds: float) -> Any:
    """Return a file's sound as float32 samples at `rate`, with its channels averaged.

    Raises ValueError for a file that is no audio, is empty, or is longer than `max_seconds`.
    """
    import soundfile
    import soxr

    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            own_rate = file.samplerate
            most = int(max_seconds * own_rate)
            # A header may promise any length, so only what can be read counts.
            wanted = min(file.frames, most + 1, _MAX_VALUES // file.channels + 1)
            channels = file.read(wanted, "float32", always_2d=True)
    except soundfile.SoundFileError as error:
        reason = getattr(error, "error_string", str(error)).rstrip(".")
        raise ValueError(f"it is no WAV or FLAC file that can be read ({reason})") from error
    if len(channels) > most:
        raise ValueError(f"it is longer than {max_seconds:g} seconds, which is the limit")
    if channels.size > _MAX_VALUES:
        raise ValueError(f"it has more than {_MAX_VALUES:,} values, which is the limit")
    if not (np.abs(channels) <= _LOUDEST).all():
        raise ValueError("it holds NaN, an infinity or a value that is too large for a sound")
    samples = channels.mean(axis=1)
    if own_rate != rate:
        samples = soxr.resample(samples, own_rate, rate)[: int(max_seconds * rate)]
    if not len(samples):
        raise ValueError("it holds no sound")
    return samples


def log_mel(samples: Any, filters: Any, hop: int, length: int) -> Any:
    """Return Whisper's features for the samples, which are cut or padded to `length`.

    `filters` has a row for each frequency of the transform, and a column for each mel band.
    """
    width = 2 * (len(filters) - 1)
    padded = np.pad(samples[:length].astype(float), (0, max(length - len(samples), 0)))
    frames = sliding_window_view(np.pad(padded, width // 2, "reflect"), width)[::hop][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(width + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(power @ filters, 1e-10)).T
    return ((np.maximum(levels, levels.max() - _DECADES) + 4) / 4).astype(np.float32)
