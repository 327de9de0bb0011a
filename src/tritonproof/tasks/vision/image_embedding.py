"""Turn each picture into one embedding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tritonproof.core.binding import BATCH, Port
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.image_encoder import EMBEDDING, HIDDEN, POOLED, ImageEncoder
from tritonproof.spec import Spec
from tritonproof.tasks.embeddings import Embedding, embedding_agreement, names_an_embedding
from tritonproof.tasks.media_example import Media
from tritonproof.tasks.vision.image_task import ImageTask
from tritonproof.tensors import Arrays, Signature


class ImageEmbedding(ImageTask):
    """This is the task of a vision model with no head, such as DINOv2."""

    name = "image-feature-extraction"
    architecture_suffixes = ("VisionModel", "VisionModelWithProjection")
    quality_metric = "cosine"

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        self.auto_class = checkpoint.own_class(self.architecture_suffixes)
        super().__init__(checkpoint, spec)
        self._require_no_options()
        self.outputs = (Port(EMBEDDING, "float", axes=(BATCH, "features")),)

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        has_no_head = checkpoint.is_headless or super().suits(checkpoint)
        return has_no_head and checkpoint.modalities == {"image"}

    def load(self, attention: str | None = None, precision: str = "fp32") -> Any:
        encoder = super().load(attention, precision)
        return ImageEncoder(encoder, self.checkpoint.has_trained_pooler)

    def skeleton(self) -> Any:
        return ImageEncoder(super().skeleton())

    def model_outputs(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        # Other exporters give the model's own outputs, and leave the choice to the caller.
        ranks = {info.name: len(info.shape) for info in offered.outputs}
        own = [
            Port(name, "float", axes=(BATCH, *(f"axis {n}" for n in range(1, ranks[name]))))
            for name in (POOLED, HIDDEN)
            if name in ranks and name not in {*name_map, *name_map.values()}
        ]
        vectors = [name for name in ranks if names_an_embedding(name)]
        vector = replace(self.outputs[0], served=vectors[0] if len(vectors) == 1 else None)
        return [vector, *own] if vectors or not own else own

    def predict(self, outputs: Arrays) -> Embedding:
        name = next(name for name in (EMBEDDING, POOLED, HIDDEN) if name in outputs)
        return Embedding.of(outputs[name].mean(axis=0) if name == HIDDEN else outputs[name])

    def agreement(
        self, examples: Sequence[Media], ours: Sequence[Embedding], theirs: Sequence[Embedding]
    ) -> dict[str, list[float]]:
        return embedding_agreement(examples, ours, theirs)
