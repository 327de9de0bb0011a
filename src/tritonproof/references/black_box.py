"""A callable, an ONNX file or another deployment as the reference."""

from typing import Any

from tritonproof.models.black_boxes.base import BlackBox
from tritonproof.references.base import Reference
from tritonproof.tensors import Arrays


class BlackBoxReference(Reference):
    """It takes its own tensors, and not the task's. It has one precision, and is never cached."""

    @property
    def box(self) -> BlackBox:
        assert self.task.black_box
        return self.task.black_box

    def run(self, inputs: Arrays) -> Arrays:
        return self.box.run(inputs)

    def describe(self) -> dict[str, Any]:
        return super().describe() | self.box.describe()
