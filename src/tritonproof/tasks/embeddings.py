"""Compare the vectors that two sides give for the same texts or pictures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tritonproof.tasks.base import Example
from tritonproof.tensors import Array

# Finding neighbours takes time with the square of this.
_MAX_NEIGHBOURS = 2000


@dataclass(frozen=True)
class Embedding:
    """The vector of one example, as a unit vector and a length."""

    direction: Array
    norm: float

    def __str__(self) -> str:
        return f"{len(self.direction)} dimensions"

    @classmethod
    def of(cls, vector: Array) -> "Embedding":
        """Split a vector into its direction and its length."""
        vector = vector.astype(np.float32).ravel()
        norm = max(float(np.linalg.norm(vector)), 1e-12)
        return cls(vector / norm, norm)


def names_an_embedding(name: str) -> bool:
    """Say whether an output's name calls it an embedding."""
    return bool(re.search("embed|vector|sentence", name.lower()))


def embedding_agreement(
    examples: Sequence[Example], ours: Sequence[Embedding], theirs: Sequence[Embedding]
) -> dict[str, list[float]]:
    """Return each pair's cosine, and whether both sides find the same nearest neighbour."""
    one, other = (np.array([each.direction for each in side]) for side in (ours, theirs))
    measures = {}
    if one.shape == other.shape:
        # The right direction at another length would still spoil a search by dot product.
        alike = [0.8 < a.norm / b.norm < 1.25 for a, b in zip(ours, theirs, strict=True)]
        measures["cosine"] = np.nan_to_num((one * other).sum(axis=1) * alike).clip(0, 1).tolist()
    # Of equal examples, either is as good a neighbour as the other.
    clusters = np.array([hash(example.cluster) for example in examples])
    same = clusters[_neighbours(one)] == clusters[_neighbours(other)]
    return measures | {"neighbour_agreement": same.astype(float).tolist()}


def _neighbours(vectors: Array) -> Array:
    """Return the index of each vector's nearest neighbour within its own block of vectors."""
    nearest = []
    for start in range(0, len(vectors), _MAX_NEIGHBOURS):
        block = vectors[start : start + _MAX_NEIGHBOURS]
        nearest.append(start + (block @ block.T - 3 * np.eye(len(block))).argmax(axis=1))
    return np.concatenate(nearest)
