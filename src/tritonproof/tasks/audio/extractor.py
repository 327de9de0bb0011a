"""A model's own way from samples to its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, LENGTH
from tritonproof.tensors import Array, Arrays

MASK = "attention_mask"


@dataclass(frozen=True)
class Extractor:
    """Prepares sounds with the model's feature extractor."""

    own: Any
    # Whether the model is told which part of a row is padding.
    masks: bool

    @property
    def rate(self) -> int:
        return int(self.own.sampling_rate)

    @property
    def name(self) -> str:
        """The model's name for its input."""
        return str(self.own.model_input_names[0])

    @cached_property
    def axes(self) -> tuple[str | int, ...]:
        """The axes of that input. One is named as the length if it follows the sound's."""
        short, long = (self.inputs([np.ones(n, np.float32)])[self.name] for n in (4000, 8000))
        pairs = zip(short.shape[1:], long.shape[1:], strict=True)
        return (BATCH, *(one if one == other else LENGTH for one, other in pairs))

    def inputs(self, sounds: Sequence[Array]) -> Arrays:
        """Return the model's inputs for these sounds, padded to the longest."""
        is_ragged = len({len(each) for each in sounds}) > 1
        made = self.own(
            [np.ascontiguousarray(each, np.float32) for each in sounds],
            sampling_rate=self.rate,
            return_tensors="np",
            return_attention_mask=self.masks,
            **({"padding": True} if is_ragged and self.masks else {}),
        )
        mask = {MASK: np.asarray(made[MASK], np.int64)} if self.masks else {}
        return {self.name: np.asarray(made[self.name], np.float32)} | mask
