"""Make a black box give its boxes as a deployment's are read, whatever the layout of each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tritonproof.core.as_deployed import AsDeployed, fitted
from tritonproof.core.binding import Binding
from tritonproof.errors import RequestFailed
from tritonproof.tasks.detection.annotations import named
from tritonproof.tasks.detection.boxes import ONLY_CLASS, Boxes, as_outputs
from tritonproof.tasks.detection.codec import picture_size
from tritonproof.tasks.detection.layouts import BoxLayout
from tritonproof.tasks.detection.matching import NOISE_SHARE, THRESHOLDS
from tritonproof.tensors import Arrays, row_count, take_rows

# In fp32, rounding moves a deep detector's boxes by this share of what one level of noise does.
_FULL_PRECISION_SHARE = 0.05


def answer_to_row(deployed: AsDeployed, binding: Binding, inputs: Arrays, row: int) -> Arrays:
    """Ask about one picture alone, since boxes of unlike number cannot share an array."""
    request = binding.capacity.fill(take_rows(inputs, [row]))
    given = deployed.run_whole(binding.outgoing(request))
    rows = row_count(request)
    return {n: a[:1] if rows > 1 and a.shape[:1] == (rows,) else a for n, a in given.items()}


@dataclass(frozen=True)
class ReferenceBoxes:
    """Runs the reference on requests in the task's names."""

    deployed: AsDeployed
    binding: Binding
    own: BoxLayout
    served: BoxLayout
    # From the reference's classes to the deployment's, where one gives names and the other numbers.
    classes: Mapping[str, str]
    # The deployment's output for each of the reference's that holds no boxes.
    others: Mapping[str, str]
    thresholds: tuple[float, ...]
    max_boxes: int | None

    def run(self, inputs: Arrays) -> Arrays:
        rows = range(row_count(inputs))
        answers = [answer_to_row(self.deployed, self.binding, inputs, row) for row in rows]
        outputs = as_outputs([self._boxes(answers[row], inputs, row) for row in rows])
        outputs = {name: array for name, array in outputs.items() if name in self.binding.outputs}
        for own, name in self.others.items():
            info = self.binding.outputs[name]
            parts = [fitted(answer[own], info, 1) for answer in answers]
            outputs[name] = np.concatenate([np.atleast_1d(each) for each in parts])
        share = _FULL_PRECISION_SHARE if self.binding.precision.is_full else 1.0
        return outputs | {
            THRESHOLDS: np.tile(self.thresholds, (len(rows), 1)),
            NOISE_SHARE: np.full(len(rows), share),
        }

    def _boxes(self, answer: Arrays, inputs: Arrays, row: int) -> Boxes:
        try:
            boxes = self.own.read(answer)
        except ValueError as error:
            raise RequestFailed(f"its boxes cannot be read: {error}") from error
        if self.own.in_pixels != self.served.in_pixels:
            boxes = boxes.scaled(picture_size(inputs, row), self.served.in_pixels)
        if not self.served.holder_of("class", "name"):
            boxes = replace(boxes, classes=(ONLY_CLASS,) * len(boxes))
        return named(boxes, self.classes).taken(range(len(boxes))[: self.max_boxes])
