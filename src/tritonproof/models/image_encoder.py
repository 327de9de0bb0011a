"""Give one vector for each picture, from whichever outputs a vision model has."""

from typing import Any

import torch

EMBEDDING = "image_embedding"
POOLED = "pooler_output"
HIDDEN = "last_hidden_state"


class ImageEncoder(torch.nn.Module):  # type: ignore[misc]
    """Adds an embedding to a model's outputs: its projection, its pooler's, or its first token."""

    def __init__(self, encoder: Any, has_trained_pooler: bool = True) -> None:
        super().__init__()
        self.encoder = encoder
        self._sources = ["image_embeds", POOLED] if has_trained_pooler else ["image_embeds"]

    def forward(self, pixel_values: Any) -> dict[str, Any]:
        outputs = dict(self.encoder(pixel_values=pixel_values))
        vector = next((outputs[n] for n in self._sources if outputs.get(n) is not None), None)
        if vector is None:
            hidden = outputs[HIDDEN]
            vector = hidden[:, 0] if hidden.ndim == 3 else hidden.mean(dim=(2, 3))
        return outputs | {EMBEDDING: vector.flatten(1)}
