"""Scripts that finish a network's outputs in the same way for text, images and audio."""

from dataclasses import dataclass

import numpy as np

from .script import Tensors, sigmoid, softmax, text_column


@dataclass
class PickClass:
    """Gives the best class's name and score.

    Unless the classes exclude one another, it gives all of them, the best first.
    """

    names: list[str]
    # What turns logits into scores: "softmax", "sigmoid" or "none".
    function: str

    def __call__(self, tensors: Tensors) -> Tensors:
        logits = tensors["logits"]
        scores = logits
        if self.function != "none":
            scores = softmax(logits) if self.function == "softmax" else sigmoid(logits)
        order = np.argsort(-logits, axis=1, kind="stable")
        order = order[:, :1] if self.function == "softmax" else order
        labels = text_column(self.names[number] for number in order.ravel())
        return {"label": labels.reshape(order.shape), "score": np.take_along_axis(scores, order, 1)}


@dataclass
class GiveVector:
    """Gives the network's one output as `embedding`, in fp32 whatever the network's precision."""

    def __call__(self, tensors: Tensors) -> Tensors:
        [vector] = tensors.values()
        return {"embedding": vector}


@dataclass
class PassOn:
    """Gives the network's outputs as they are, for a task that has no other form of answer."""

    def __call__(self, tensors: Tensors) -> Tensors:
        return tensors
