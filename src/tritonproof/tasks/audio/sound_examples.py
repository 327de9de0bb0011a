"""Read the sound of an example, which may be a file of the user's or a made-up one."""

import numpy as np

from tritonproof.errors import InputError
from tritonproof.tasks.audio.sounds import AUDIO, MAX_SECONDS, made_up_sound, read_sound, saved
from tritonproof.tasks.media import file_columns
from tritonproof.tasks.media_example import Media
from tritonproof.tensors import Array

AUDIO_COLUMNS = file_columns(AUDIO, "wav", "audio_filepath")


def file_of(example: Media, rate: int) -> bytes:
    """Return an example's file, which is made up if the example is only a seed."""
    if not isinstance(example.source, int):
        return example.content() or b""
    random = np.random.default_rng(example.source)
    return saved(made_up_sound(random, int(random.uniform(0.4, 1) * rate), rate), rate)


def samples_of(example: Media, rate: int, max_seconds: float = MAX_SECONDS) -> Array:
    """Read or make up an example's sound, and return it as one channel at `rate`."""
    try:
        return read_sound(file_of(example, rate), rate, max_seconds)
    except ValueError as error:
        raise InputError(
            f"{example.where}: cannot use the audio: {error}. Mend or remove it."
        ) from error
