"""Scripts that finish a network's outputs in the same way for text, images and audio."""

from dataclasses import dataclass

import numpy as np

from .script import Tensors, sigmoid, softmax, text_column


@dataclass
class PickClass:
    """Gives the best class's name and probability.

    If each class has a probability of its own, it gives all of them, the best first.
    """

    names: list[str]
    independent: bool

    def __call__(self, tensors: Tensors) -> Tensors:
        logits = tensors["logits"]
        shares = sigmoid(logits) if self.independent else softmax(logits)
        order = np.argsort(-logits, axis=1, kind="stable")[:, : None if self.independent else 1]
        labels = text_column(self.names[number] for number in order.ravel())
        return {"label": labels.reshape(order.shape), "score": np.take_along_axis(shares, order, 1)}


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
