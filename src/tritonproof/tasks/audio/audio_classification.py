"""Classify sounds."""

from tritonproof.models.checkpoint import Checkpoint
from tritonproof.tasks.audio.audio_task import AudioTask
from tritonproof.tasks.media_classes import MediaClassification


class AudioClassification(MediaClassification, AudioTask):
    """This is the task of a model that names a keyword, a language or a kind of sound."""

    name = "audio-classification"
    auto_class = "AutoModelForAudioClassification"
    architecture_suffixes = ("ForAudioClassification", "ForSequenceClassification")

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return super().suits(checkpoint) and "audio" in checkpoint.modalities

    _pipeline = "AudioClassificationPipeline"
