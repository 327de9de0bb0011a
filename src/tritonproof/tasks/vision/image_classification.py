"""Classify pictures."""

from tritonproof.models.checkpoint import Checkpoint
from tritonproof.tasks.media_classes import MediaClassification
from tritonproof.tasks.vision.image_task import ImageTask


class ImageClassification(MediaClassification, ImageTask):
    """This is the task of an image classifier, from transformers or from timm."""

    name = "image-classification"
    auto_class = "AutoModelForImageClassification"
    architecture_suffixes = ("ForImageClassification", "ForImageClassificationWithTeacher")

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return super().suits(checkpoint) and checkpoint.config.num_labels > 0

    _pipeline = "ImageClassificationPipeline"
