"""Transcribe speech with a CTC model, which gives a token for each frame of the sound."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, Port
from tritonproof.data.records import Record
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.spec import Spec
from tritonproof.tasks.audio import word_errors
from tritonproof.tasks.audio.audio_task import AudioTask
from tritonproof.tasks.media_example import Media
from tritonproof.tasks.model_task import ModelTask
from tritonproof.tensors import Array, Arrays, alternatives_of, as_text

TRANSCRIPT = "transcript"


class SpeechRecognition(AudioTask):
    """This is the task of a model such as wav2vec 2.0. Whisper has a class of its own."""

    name = "automatic-speech-recognition"
    auto_class = "AutoModelForCTC"
    architecture_suffixes = ("ForCTC", "WhisperForConditionalGeneration")
    quality_metric = "word_accuracy"
    finished_output = Port(TRANSCRIPT, "text", axes=(BATCH,), reading="transcr|text")

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        self._require_no_options()
        self.columns = (*self.columns, *word_errors.TRANSCRIPT_COLUMNS)
        self.tokenizer = checkpoint.tokenizer()
        if self.tokenizer is None:
            raise spec.mistake("tokenizer", "A transcript needs the model's vocabulary. Name it.")
        self.outputs = (Port("logits", "float", axes=(BATCH, "frames", "tokens")),)

    @classmethod
    def variant_for(cls, checkpoint: Checkpoint) -> type[ModelTask]:
        if checkpoint.config.model_type != "whisper":
            return cls
        from tritonproof.tasks.generation.whisper import WhisperTranscription

        return WhisperTranscription

    def predict(self, outputs: Arrays) -> str:
        if TRANSCRIPT in outputs:
            return str(as_text(np.asarray(outputs[TRANSCRIPT])).item())
        return self.spelt(outputs["logits"].argmax(axis=1))

    def finish(self, item: Any, outputs: Arrays, tie: float) -> Arrays:
        logits = outputs["logits"]
        near = logits >= logits.max(axis=1, keepdims=True) - tie
        rivals = near[near.sum(axis=1) > 1].sum(axis=0)
        # Each rival in a frame may add or remove its own text, and a space or a repeat beside it.
        edits = sum(
            int(rivals[token]) * max(len(self.spelt(np.array([token]))), 1)
            for token in np.flatnonzero(rivals)
        )
        return {
            TRANSCRIPT: np.array(self.spelt(logits.argmax(axis=1))),
            alternatives_of(TRANSCRIPT): np.array(json.dumps({"edits": edits})),
        }

    def score(self, example: Media, prediction: str) -> dict[str, float]:
        return {"word_accuracy": word_errors.word_accuracy(example.label, prediction)}

    def pooled_metrics(
        self, examples: Sequence[Media], predictions: Sequence[str | None]
    ) -> dict[str, float]:
        heard = [each or "" for each in predictions]
        return {"wer": word_errors.word_error_rate([each.label for each in examples], heard)}

    def agreement(
        self, examples: Sequence[Media], ours: Sequence[str], theirs: Sequence[str]
    ) -> dict[str, list[float]]:
        return word_errors.transcript_agreement(ours, theirs)

    def _label(self, record: Record) -> str | None:
        return word_errors.transcript_in(record)

    def spelt(self, frames: Array) -> str:
        """Return the text that the tokenizer makes of each frame's token."""
        return str(self.tokenizer.decode(frames.tolist()))
