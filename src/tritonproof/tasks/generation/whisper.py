"""Defines speech recognition with Whisper, which hears a sound and then generates its text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tritonproof.core.generation import Generation, Prompt, Sound
from tritonproof.data.records import Record
from tritonproof.decoding.settings import AudioFormat, Facts
from tritonproof.disk_lists import spooled
from tritonproof.errors import did_you_mean
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.processors import feature_extractor
from tritonproof.spec import Spec
from tritonproof.tasks.audio import sound_examples, sounds, word_errors
from tritonproof.tasks.audio.extractor import Extractor
from tritonproof.tasks.codec import Random
from tritonproof.tasks.generation.sound_prompts import SoundPrompts
from tritonproof.tasks.generation.task import GenerationOptions, GenerationTask
from tritonproof.tasks.media import made_up_examples, media_in
from tritonproof.tasks.media_example import Media
from tritonproof.tensors import Arrays

_SAMPLE_SIZE = 4
# Whisper's own decoder stops at half of its context.
_USUAL_NEW_TOKENS = 224


class WhisperOptions(GenerationOptions):
    """The `task_options` of Whisper. With no language, the model picks one for each sound."""

    language: str | None = None
    probed_token_ids: int = 1024


@dataclass(frozen=True)
class SpokenExample(Media):
    """A sound, with the words that were spoken if the data has them."""

    rate: int = 16_000
    # No loss is measured on a transcript, whose case and punctuation are not the model's.
    target: None = None

    @property
    def prompt(self) -> Sound:
        return Sound.of(sound_examples.file_of(self, self.rate))


class WhisperTranscription(GenerationTask):
    """Transcribes up to 30 seconds of sound at a time, with no timestamps."""

    name = "automatic-speech-recognition"
    prompts = SoundPrompts
    raw_inputs = ("audio",)
    auto_class = "AutoModelForSpeechSeq2Seq"
    quality_metric = "word_accuracy"
    options_class = WhisperOptions
    options: WhisperOptions
    columns = (*sound_examples.AUDIO_COLUMNS, *word_errors.TRANSCRIPT_COLUMNS, "id")

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        self._extractor = Extractor(feature_extractor(checkpoint), masks=False)
        super().__init__(checkpoint, spec)

    @property
    def mel_filters(self) -> Any:
        """The weights that turn a spectrum into the model's bands."""
        return self._extractor.own.mel_filters

    def encode(self, prompt: Prompt) -> list[Any]:
        """Return a sound's samples, which stand where another model's token ids would."""
        assert isinstance(prompt, Sound)
        return sounds.read_sound(prompt.content, self._extractor.rate).tolist()

    def source_inputs(self, prompt: Sequence[Any]) -> Arrays:
        return self._extractor.inputs([np.array(prompt, np.float32)])

    def _decode(self, ids: list[int]) -> str:
        # Whisper's own `decode` drops timestamps, which are tokens like any other here.
        return str(self.served_tokenizer.decode(ids))

    def read_examples(self, records: Iterable[Record]) -> Sequence[Any]:
        return spooled(self._clip(record, number) for number, record in enumerate(records, 1))

    def _clip(self, record: Record, number: int) -> SpokenExample:
        rate = self._extractor.rate
        more = {"label": word_errors.transcript_in(record), "rate": rate}
        columns = sound_examples.AUDIO_COLUMNS
        example = media_in(SpokenExample, record, number, columns, self._spec, **more)
        sound_examples.samples_of(example, rate, self._extractor.own.n_samples / rate)
        return example

    def sample_examples(self) -> Sequence[Any]:
        return self._spoken(made_up_examples(_SAMPLE_SIZE))

    def generated_examples(self, count: int, random: Random) -> Sequence[Any]:
        return self._spoken(made_up_examples(count, random))

    def score(self, example: Any, prediction: Generation) -> dict[str, float]:
        return {"word_accuracy": word_errors.word_accuracy(example.label, prediction.text)}

    def pooled_metrics(
        self, examples: Sequence[Any], predictions: Sequence[Generation | None]
    ) -> dict[str, float]:
        heard = [each.text if each else "" for each in predictions]
        return {"wer": word_errors.word_error_rate([each.label for each in examples], heard)}

    def agreement(
        self, examples: Sequence[Any], ours: Sequence[Generation], theirs: Sequence[Generation]
    ) -> dict[str, list[float]]:
        return word_errors.transcript_agreement(ours, theirs)

    def _spoken(self, examples: Sequence[Media]) -> list[SpokenExample]:
        return [SpokenExample(each.id, each.source, rate=self._extractor.rate) for each in examples]

    def _adjust(self, config: Any) -> None:
        if self.options.language:
            config.language = self.options.language

    def _own_settings(self, own: dict[str, Any]) -> dict[str, Any]:
        most = min(_USUAL_NEW_TOKENS, self.facts.context // 2)
        return {"max_new_tokens": most} | super()._own_settings(own)

    def _facts(self, own: dict[str, Any]) -> Facts:
        extractor = self._extractor.own
        return replace(
            super()._facts(own),
            context=self.checkpoint.config.max_target_positions,
            start_id=own["decoder_start_token_id"],
            max_input=extractor.n_samples,
            opening_ids=self._opening(own),
            audio=AudioFormat(extractor.sampling_rate, extractor.hop_length),
        )

    def _opening(self, own: dict[str, Any]) -> tuple[tuple[int, ...], ...]:
        """Whisper first names a language, then its job, and then that it gives no timestamps."""
        codes = {name.strip("<|>"): token for name, token in own.get("lang_to_id", {}).items()}
        codes = codes if own.get("is_multilingual", True) else {}
        language = self._code_of(own.get("language"))
        if language and language not in codes:
            hint = did_you_mean(language, codes)
            raise self._spec.mistake("task_options.language", f"it has no '{language}'. {hint}")
        if "lang_to_id" not in own and (forced := own.get("forced_decoder_ids")):
            return tuple((token,) for _, token in forced if token is not None)
        jobs = own.get("task_to_id", {}) if codes else {}
        if language or "task" in own:
            named = [codes.get(language), jobs.get(own.get("task", "transcribe"))]
        else:
            # Older checkpoints name both by position. With neither, transformers names no job.
            named = [token for _, token in own.get("forced_decoder_ids", ())]
        steps: tuple[list[Any], ...] = (
            [token for token in named if token in codes.values()] or sorted(codes.values()),
            [token for token in named if token in jobs.values()],
            [own.get("no_timestamps_token_id")],
        )
        return tuple(tuple(step) for step in steps if step and None not in step)

    def _code_of(self, language: str | None) -> str | None:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        return language and TO_LANGUAGE_CODE.get(language.lower(), language.strip("<|>"))
