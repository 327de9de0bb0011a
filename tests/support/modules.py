"""Plain torch modules as references, and scripts or graphs that serve them rightly or wrongly."""

import numpy as np
import onnx
import torch

import tritonproof
from tests.support import deployments as deploy


class Function(torch.nn.Module):
    """A module that only calls a function of its input `x`."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def script(root, expression, dims, output_dims=None, kinds=("FP32", "FP32"), **changes):
    """Serve a NumPy expression of `x` as the model 'm'."""
    answer = f"def answer(self, feed):\n    x = feed['x']\n    return {{'output': {expression}}}"
    inputs = deploy.entries(["x"], kinds[0], dims)
    outputs = deploy.entries(["output"], kinds[1], output_dims or dims)
    deploy.python_model(root, None, answer, name="m", input=inputs, output=outputs, **changes)


def validate(function, examples, **options):
    module = function if isinstance(function, torch.nn.Module) else Function(function)
    return tritonproof.validate("m", reference=module, example_inputs=examples, **options)


def graph_of(module, examples, folder, **options):
    """Our export of the module, as a graph that can be changed and served with no manifest."""
    made = tritonproof.export(module, example_inputs=examples, repository=folder, **options)
    return onnx.load(made.path / "model.onnx")


def statuses(report):
    return {check["name"]: check["status"] for check in report.checks}


def failed(report):
    return {name for name, status in statuses(report).items() if status == "fail"}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
