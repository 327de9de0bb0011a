"""The scripts of a raw export that takes sound. They must match the model's own extractor."""

from collections.abc import Iterator

import numpy as np

from tritonproof.core.binding import LENGTH
from tritonproof.errors import InputError
from tritonproof.exporters.raw.steps import (
    Postprocessing,
    Preprocessing,
    RawSteps,
    class_finishing,
    column,
    plain_finishing,
    score_function,
)
from tritonproof.processing.audio import (
    FilterBank,
    LogMel,
    NormalisedSamples,
    PrepareSound,
    Transcribe,
)
from tritonproof.tasks.audio.audio_task import AudioTask
from tritonproof.tasks.audio.extractor import Extractor
from tritonproof.tasks.audio.sounds import AUDIO, MAX_SECONDS, made_up_sound
from tritonproof.tasks.audio.speech_recognition import TRANSCRIPT, SpeechRecognition

# A spectrogram is a logarithm, which magnifies the rounding of its quietest bands.
_SCRIPT_TOLERANCE = 2e-3


def steps_for(task: AudioTask) -> RawSteps:
    """Return the steps before and after the network."""
    rows = 1 if LENGTH in task.extractor.axes else None
    script = sound_script(task.extractor)
    before = Preprocessing(script, [column(AUDIO)], ["soundfile", "soxr"], max_rows=rows)
    if isinstance(task, SpeechRecognition):
        return before, Postprocessing(_transcribing(task), [column(TRANSCRIPT)])
    if not task.classes:
        return before, plain_finishing(task.outputs)
    config = task.checkpoint.config
    # Unlike the others, the pipeline for sounds has no rule of its own for a single label.
    is_stated = config.problem_type in ("regression", "multi_label_classification")
    function = score_function(config) if is_stated else "softmax"
    return before, class_finishing(task.classes.names, function)


def sound_script(extractor: Extractor) -> PrepareSound:
    """Return the first script that gives this extractor's values, or raise InputError."""
    random = np.random.default_rng(0)
    sounds = [made_up_sound(random, count, extractor.rate) for count in (3001, 12_345)]
    wanted = [extractor.inputs([sound])[extractor.name][0] for sound in sounds]
    for script in _candidates(extractor):
        pairs = zip(map(script.features, sounds), wanted, strict=True)
        if all(a.shape == b.shape and np.abs(a - b).max() < _SCRIPT_TOLERANCE for a, b in pairs):
            return script
    raise InputError(
        f"No script without transformers is known to match {type(extractor.own).__name__}. "
        "Leave out --interface raw."
    )


def _candidates(extractor: Extractor) -> Iterator[PrepareSound]:
    own, rate, name = extractor.own, extractor.rate, extractor.name
    yield PrepareSound(rate, MAX_SECONDS, name)
    yield NormalisedSamples(rate, MAX_SECONDS, name)
    filters = np.asarray(getattr(own, "mel_filters", [])).tolist()
    if filters and hasattr(own, "n_samples"):
        yield LogMel(rate, MAX_SECONDS, name, filters, own.hop_length, own.n_samples)
    if filters and hasattr(own, "num_mel_bins") and hasattr(own, "mean"):
        mean, deviation = (own.mean, 2 * own.std) if own.do_normalize else (0.0, 1.0)
        yield FilterBank(rate, MAX_SECONDS, name, filters, own.max_length, mean, deviation)


def _transcribing(task: SpeechRecognition) -> Transcribe:
    count = task.checkpoint.config.vocab_size
    # Between two copies of a letter, a token shows its own text even if that is a space.
    letter = next(n for n in range(count) if task.spelt(np.array([n])).isalpha())
    blank = task.tokenizer.pad_token_id
    width = len(task.spelt(np.array([letter])))
    between = (np.array([letter, blank, n, blank, letter]) for n in range(count))
    script = Transcribe([task.spelt(frames)[width:-width] for frames in between])
    trials = np.random.default_rng(0).integers(count, size=(20, 30)).repeat(2, axis=1)
    if any(script.spell(frames) != task.spelt(frames) for frames in trials):
        raise InputError(
            f"No script without transformers is known to match "
            f"{type(task.tokenizer).__name__}. Leave out --interface raw."
        )
    return script
