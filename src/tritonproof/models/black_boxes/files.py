"""An ONNX file or a TorchScript file as a black box, run in this process."""

import zipfile
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError, LoadRefused, first_line
from tritonproof.models.black_boxes.base import BlackBox
from tritonproof.runners.onnx_runner import OnnxRunner
from tritonproof.tensors import Arrays

TORCH_SUFFIXES = (".pt", ".pth", ".ts", ".torchscript", ".pt2")


class OnnxBox(BlackBox):
    """An ONNX file, which ONNX Runtime runs on the CPU."""

    runtime = "onnxruntime"

    def __init__(self, path: Path, examples: Arrays | None = None) -> None:
        if not path.is_file():
            raise InputError(f"The reference {path} does not exist. Check the path.")
        try:
            self._runner = OnnxRunner(path)
        except LoadRefused as error:
            raise InputError(f"Cannot load the reference {path}: {error}. Give another.") from error
        self.label = str(path)
        self.examples = examples
        self.signature = self._runner.signature

    def run(self, inputs: Arrays) -> Arrays:
        # Triton cannot serve a graph's outputs that are maps or sequences either.
        outputs = self._runner.run(inputs)
        return {name: array for name, array in outputs.items() if hasattr(array, "dtype")}


def load_torchscript(path: Path) -> Any:
    """Load a TorchScript file. A file of any other kind is a pickle, and is never opened."""
    import torch

    if not path.is_file():
        raise InputError(f"The model {path} does not exist. Check the path.")
    names = zipfile.ZipFile(path).namelist() if zipfile.is_zipfile(path) else []
    if not any(name.endswith("/constants.pkl") for name in names):
        raise InputError(
            f"{path} is not TorchScript. If it holds weights, load them in a factory, and name "
            "that as model.py:build:\n"
            "  def build():\n"
            "      model = MyModel()\n"
            f"      model.load_state_dict(torch.load({str(path)!r}, weights_only=True))\n"
            "      return model, example_inputs"
        )
    try:
        return torch.jit.load(path, map_location="cpu").eval()
    except (RuntimeError, ValueError) as error:
        raise InputError(f"Cannot load {path}: {first_line(error)}. Save it again.") from error
