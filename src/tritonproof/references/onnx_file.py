"""An ONNX file as the reference, run in this process."""

from pathlib import Path

from tritonproof.core.constants import Constant
from tritonproof.core.reference import OpaqueReference
from tritonproof.errors import InputError, LoadRefused
from tritonproof.formats.onnx.constants import onnx_constants
from tritonproof.formats.onnx.runner import OnnxRunner
from tritonproof.tensors import Arrays


class OnnxReference(OpaqueReference):
    """An ONNX file, which ONNX Runtime runs on the CPU."""

    runtime = "onnxruntime"

    def __init__(self, path: Path, examples: Arrays | None = None) -> None:
        if not path.is_file():
            raise InputError(f"The reference {path} does not exist. Check the path.")
        try:
            self._runner = OnnxRunner(path)
        except LoadRefused as error:
            raise InputError(f"Cannot load the reference {path}: {error}. Give another.") from error
        self._path = path
        self.label = str(path)
        self.examples = examples
        self.signature = self._runner.signature

    def run(self, inputs: Arrays) -> Arrays:
        # Triton cannot serve a graph's outputs that are maps or sequences either.
        outputs = self._runner.run(inputs)
        return {name: array for name, array in outputs.items() if hasattr(array, "dtype")}

    def constants(self) -> list[Constant]:
        return list(onnx_constants(self._path, self.label))
