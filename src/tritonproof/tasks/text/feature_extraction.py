"""Sentence embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tritonproof.data.records import Record
from tritonproof.files import fingerprint
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.pooling import EMBEDDING, HIDDEN, PoolingConfig, SentenceEncoder
from tritonproof.runners.binding import BATCH, LENGTH, Port
from tritonproof.spec import Spec
from tritonproof.tasks.text.text_task import Text, TextTask
from tritonproof.tensors import Array, Arrays, Signature

# Finding neighbours takes time with the square of this.
_MAX_NEIGHBOURS = 2000


@dataclass(frozen=True)
class Embedding:
    direction: Array
    norm: float

    def __str__(self) -> str:
        return f"{len(self.direction)} dimensions"


class FeatureExtraction(TextTask):
    name = "feature-extraction"
    auto_class = "AutoModel"

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        self._pooling = PoolingConfig.of(checkpoint)
        settings = checkpoint.json_file("sentence_bert_config.json") or {}
        self._max_length = self._max_length or settings.get("max_seq_length")
        self._lower_case = bool(settings.get("do_lower_case"))
        self.outputs = (Port(EMBEDDING, "float", axes=(BATCH, "features")),)

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        bare = f"{type(checkpoint.config).__name__.removesuffix('Config')}Model"
        reads_text = hasattr(checkpoint.config, "vocab_size")
        return reads_text and (
            bare in checkpoint.architectures or bool(checkpoint.file("modules.json"))
        )

    @property
    def identity(self) -> str | None:
        own = self.checkpoint.identity
        return own and fingerprint([own, self._pooling.facts])

    def load(self, attention: str | None = None, precision: str = "fp32") -> Any:
        return SentenceEncoder(super().load(attention, precision), self._pooling)

    def skeleton(self) -> Any:
        return SentenceEncoder(super().skeleton(), self._pooling)

    def model_outputs(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        # Many exports leave the pooling to their callers. The reference then stops there too.
        names = {*(info.name for info in offered.outputs), *name_map, *name_map.values()}
        if EMBEDDING not in names and any(len(info.shape) == 3 for info in offered.outputs):
            return (Port(HIDDEN, "float", axes=(BATCH, LENGTH, "features")),)
        return self.outputs

    def predict(self, outputs: Arrays) -> Embedding:
        vector = outputs[EMBEDDING] if EMBEDDING in outputs else outputs[HIDDEN].mean(axis=0)
        vector = vector.astype(np.float32)
        norm = max(float(np.linalg.norm(vector)), 1e-12)
        return Embedding(vector / norm, norm)

    def agreement(
        self, examples: Sequence[Text], ours: Sequence[Embedding], theirs: Sequence[Embedding]
    ) -> dict[str, list[float]]:
        one, other = (np.array([each.direction for each in side]) for side in (ours, theirs))
        measures = {}
        if one.shape == other.shape:
            # The right direction at another length would still spoil a search by dot product.
            alike = [0.8 < a.norm / b.norm < 1.25 for a, b in zip(ours, theirs, strict=True)]
            measures["cosine"] = (
                np.nan_to_num((one * other).sum(axis=1) * alike).clip(0, 1).tolist()
            )
        # Of equal texts, either is as good a neighbour as the other.
        texts = np.array([hash(example.cluster) for example in examples])
        measures["neighbour_agreement"] = (
            (texts[_neighbours(one)] == texts[_neighbours(other)]).astype(float).tolist()
        )
        return measures

    def _example(self, record: Record, number: int) -> Text:
        example = super()._example(record, number)
        return replace(example, text=example.cluster.lower()) if self._lower_case else example

    def _label(self, record: Record) -> None:
        return None


def _neighbours(vectors: Array) -> Array:
    """Each one's nearest other, within its own block."""
    nearest = []
    for start in range(0, len(vectors), _MAX_NEIGHBOURS):
        block = vectors[start : start + _MAX_NEIGHBOURS]
        nearest.append(start + (block @ block.T - 3 * np.eye(len(block))).argmax(axis=1))
    return np.concatenate(nearest)
