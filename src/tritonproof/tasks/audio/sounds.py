"""Sounds from files, and made-up ones for probes."""

import io
from collections.abc import Callable, Mapping

import numpy as np

from tritonproof.tasks.codec import Random
from tritonproof.tensors import Array

AUDIO = "audio"
# Attention needs memory with the square of a sound's length.
MAX_SECONDS = 120
# Past the 30 and 60 seconds at which scripts and services often cut.
LONG_SECONDS = (33, 64)
# An hour of stereo at 32 kHz, and the values of 32-bit integers.
_MAX_VALUES = 230_400_000
_LOUDEST = 2.0**32
# Drawing takes 200 bytes for each sample.
_LONGEST_DRAWN = 160_000
_HARMONICS = np.arange(1, 25)[:, None]

EXTREMES: Mapping[str, Callable[[Array], Array]] = {
    "silence": lambda samples: samples * 0,
    "a whisper": lambda samples: samples / 300,
    "clipping": lambda samples: (samples * 20).clip(-1, 1),
    "an offset from zero": lambda samples: samples / 2 + 0.4,
    "silence after the sound": lambda samples: (
        samples * (np.arange(len(samples)) < len(samples) / 2)
    ),
    "noise": lambda samples: samples * 9973 % 1 - 0.5,
}
# Each is the file's format, its type of sample, its channels, and its rate if not the model's.
_FORMS = {
    "16-bit WAV": ("WAV", "PCM_16", 1, None),
    "24-bit WAV": ("WAV", "PCM_24", 1, None),
    "float WAV": ("WAV", "FLOAT", 1, None),
    "FLAC": ("FLAC", "PCM_16", 1, None),
    "stereo": ("WAV", "PCM_16", 2, None),
    "8 kHz": ("WAV", "PCM_16", 1, 8000),
    "44.1 kHz": ("WAV", "PCM_16", 1, 44_100),
    "stereo FLAC at 48 kHz": ("FLAC", "PCM_24", 2, 48_000),
}


def made_up_sound(random: Random, count: int, rate: int) -> Array:
    """Return `count` samples of a babbling voice, since a trained model hears little in noise."""
    if count > _LONGEST_DRAWN:
        return lengthened(made_up_sound(random, _LONGEST_DRAWN, rate), count)

    def wandering(low: float, high: float) -> Array:
        turns = random.uniform(low, high, 2 + 6 * count // rate)
        return np.interp(np.linspace(0, len(turns) - 1, count), range(len(turns)), turns)

    pitch = wandering(90, 220)
    formants = (wandering(300, 800), wandering(900, 2300))
    strengths = sum(1 / (1 + ((_HARMONICS * pitch - each) / 120) ** 2) for each in formants)
    voice = (strengths * np.sin(2 * np.pi * _HARMONICS * np.cumsum(pitch) / rate)).sum(axis=0)
    samples = voice * wandering(0, 1) ** 2 + random.normal(0, 0.02, count)
    return (random.uniform(0.2, 0.8) * samples / np.abs(samples).max()).astype(np.float32)


def lengthened(samples: Array, count: int) -> Array:
    """Cut a sound, or repeat it. Each repeat has its own loudness, so that no two are alike."""
    repeats = count // len(samples) + 1
    gains = 1 - 0.5 * (np.arange(repeats) * 0.618 % 1)
    return np.outer(gains, samples).ravel()[:count].astype(np.float32)


def rate_of(content: bytes) -> int:
    """Return the rate of a sound's file. Raises RuntimeError if it is none."""
    import soundfile

    return int(soundfile.info(io.BytesIO(content)).samplerate)


def saved(samples: Array, rate: int, kind: str = "WAV", subtype: str = "PCM_16") -> bytes:
    """Return a sound as the bytes of a file."""
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    content = file.getvalue()
    # A float file holds the time of writing, which would make each run's probes new.
    stamp = content.find(b"PEAK", 0, 128) + 12
    return content[:stamp] + bytes(4) + content[stamp + 4 :] if subtype == "FLOAT" else content


def files_of_every_form(
    random: Random, seconds: float, rate: int, heard: Array | None = None
) -> dict[str, bytes]:
    """Return a made-up sound, or one `heard` at `rate`, in each way that files hold one."""
    files = {}
    for label, (kind, subtype, channels, other_rate) in _FORMS.items():
        own = other_rate or rate
        if heard is None:
            samples = [made_up_sound(random, int(seconds * own), own) for _ in range(channels)]
        else:
            samples = [resampled(heard, rate, own) * gain for gain in (0.9, 0.4)[:channels]]
        files[label] = saved(np.stack(samples, axis=1), own, kind, subtype)
    return files


def resampled(samples: Array, rate: int, other_rate: int) -> Array:
    """Return the same sound at another rate."""
    import soxr

    return samples if rate == other_rate else soxr.resample(samples, rate, other_rate)


def describe_file(content: bytes, rate: int) -> tuple[int, set[str]]:
    """Return a file's length in samples at `rate`, and its kinds as `limits.exclude` names them."""
    import soundfile

    info = soundfile.info(io.BytesIO(content))
    kinds = {
        "flac": info.format == "FLAC",
        "stereo": info.channels > 1,
        "resampled": info.samplerate != rate,
        "wide-samples": info.subtype != "PCM_16",
    }
    return round(info.duration * rate), {kind for kind, holds in kinds.items() if holds}


def read_sound(content: bytes, rate: int, max_seconds: float = MAX_SECONDS) -> Array:
    """Return a file's samples in one channel at `rate`, as librosa would. Raises ValueError."""
    import soundfile

    try:
        info = soundfile.info(io.BytesIO(content))
        # A header may promise any length, so reading stops just past the limits.
        most = min(int(max_seconds * info.samplerate), _MAX_VALUES // info.channels)
        frames, own_rate = soundfile.read(
            io.BytesIO(content), min(info.frames, most + 1), dtype="float32", always_2d=True
        )
    except soundfile.SoundFileError as error:
        reason = getattr(error, "error_string", str(error)).rstrip(".")
        raise ValueError(f"it is no WAV or FLAC file that can be read ({reason})") from error
    if len(frames) > most:
        raise ValueError(f"it is longer than {most / own_rate:g} seconds, which is the limit")
    if not np.abs(frames).max(initial=0) <= _LOUDEST:
        raise ValueError("it holds NaN, an infinity or a value that is too large for a sound")
    samples = np.mean(frames, axis=1)
    samples = resampled(samples, own_rate, rate)[: int(max_seconds * rate)]
    if not samples.size:
        raise ValueError("it holds no sound")
    return samples
