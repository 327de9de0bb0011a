"""Undo the rounding in a dynamically quantised graph, so that all else in it can be judged tightly.

Activations stay floats. A weight that is the reference's but for its rounding gets the reference's
value, and any other keeps its own. What then differs from the reference is no noise.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tritonproof.errors import LoadRefused
from tritonproof.model_repository.onnx_graph import load_graph, tensor_values
from tritonproof.models.adapter import as_merged
from tritonproof.reports.results import CheckResult, Diagnosis
from tritonproof.tensors import Array, Arrays
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.deployment import in_turn
from tritonproof.validation.diagnosis.triggers import describe_trigger
from tritonproof.validation.request_log import RequestLog
from tritonproof.validation.tensors.artifact import OpenArtifact
from tritonproof.validation.tensors.comparator import TensorComparator
from tritonproof.validation.tensors.deployment import InProcess
from tritonproof.validation.tensors.weights import by_shape, likest

# Rounding moves a weight by half a step at most.
_HALF_STEP = 0.51
# With more of a matrix further off, it was quantised in some other way, such as GPTQ.
_MOST_OFF = 0.2
# Protobuf holds 2 GiB, and each weight grows to four bytes.
_MAX_WEIGHTS = 400_000_000


class _UnknownScheme(Exception):
    """The graph is quantised in a way that cannot be undone here."""


@dataclass
class DequantisedCheck(Check):
    """Runs the probes through the file with its rounding undone, in process."""

    artifact: OpenArtifact
    # Holds outputs to the reference, at the tolerance of an fp16 export.
    comparator: TensorComparator
    requests: Sequence[Arrays]
    name: str = "dequantised"

    def run(self, context: CheckContext) -> CheckResult:
        file = self.artifact.file
        try:
            weights = _reference_matrices(context)
            chain = file.runner(graphs=[_dequantised(path, weights) for path in file.paths])
        except (_UnknownScheme, LoadRefused) as error:
            gap = f"errors within the noise of {context.session.precision.name}, off the data"
            detail = f"the file's rounding cannot be undone: {error}"
            return CheckResult(self.name, "skipped", detail, untested=(gap,))
        sender = InProcess(self.artifact.reopened(chain))
        comparator = self.comparator.prepared(self.requests)
        log = RequestLog()
        for round in in_turn(list(filter(comparator.accepts, self.requests))):
            log.record(self.name, round, comparator.compare(round, sender.send(round)))
        result = log.total.result(self.name, "the file with its rounding undone", "request")
        if result.status != "fail":
            return result
        diagnosis = Diagnosis(
            "export",
            f"{file.label} is wrong even with its rounding undone, so this is no noise.",
            f"with its rounding undone, {result.detail}",
            describe_trigger(log.observations, None),
        )
        return replace(result, diagnosis=diagnosis)


def _reference_matrices(context: CheckContext) -> Mapping[tuple[int, ...], list[Array]]:
    runner = context.validator.reference.source.torch_runner("fp32")
    if runner is None:
        raise _UnknownScheme("the reference does not expose its weights")
    matrices = (each for each in as_merged(runner.module).parameters() if each.ndim == 2)
    return by_shape(each.detach().cpu().numpy() for each in matrices)


def _dequantised(path: Path, own: Mapping[tuple[int, ...], list[Array]]) -> bytes:
    model = load_graph(path)
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    products = [node for node in graph.node if node.op_type == "MatMulInteger"]
    if (
        sum(np.prod(stored[n.input[1]].dims) for n in products if n.input[1] in stored)
        > _MAX_WEIGHTS
    ):
        raise _UnknownScheme("it is too large")
    scales = _weight_scales(graph, stored)

    def values(name: str) -> Array:
        return tensor_values(stored[name], path.parent).astype(np.float32)

    nodes = []
    for node in graph.node:
        if node.op_type == "DynamicQuantizeLinear":
            nodes.append(helper.make_node("Identity", node.input, node.output[:1]))
            nodes.append(helper.make_node("Constant", [], node.output[1:2], value_float=1.0))
        elif node.op_type == "MatMulInteger" and node.output[0] in scales:
            steps = values(node.input[1]) - (values(node.input[3]) if node.input[3:] else 0)
            weight = _unrounded(steps, values(scales[node.output[0]]), own)
            graph.initializer.append(numpy_helper.from_array(weight, f"{node.output[0]}.unrounded"))
            nodes.append(
                helper.make_node("MatMul", [node.input[0], graph.initializer[-1].name], node.output)
            )
        elif any(word in node.op_type for word in ("Integer", "uantize", "QLinear", "QAttention")):
            raise _UnknownScheme(f"it uses {node.op_type}")
        else:
            nodes.append(node)
    # The declared types of what used to be integers no longer hold.
    rebuilt = helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    model.graph.CopyFrom(rebuilt)
    return bytes(model.SerializeToString())


def _weight_scales(graph: Any, stored: Mapping[str, onnx.TensorProto]) -> dict[str, str]:
    """For each integer product, the stored scale that its result is multiplied by after a cast."""
    makers = {name: node for node in graph.node for name in node.output}
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    return {
        node.output[0]: scale
        for node in graph.node
        if node.op_type == "MatMulInteger" and node.input[1] in stored
        for cast in readers[node.output[0]]
        for product in readers[cast.output[0]]
        for factor in product.input
        if factor in makers and makers[factor].op_type == "Mul"
        for scale in makers[factor].input
        if scale in stored
    }


def _unrounded(steps: Array, scale: Array, own: Mapping[tuple[int, ...], list[Array]]) -> Array:
    """The reference's matrix in units of the scale, wherever it rounds to the stored value."""
    match = likest(steps, own.get(steps.shape, ()))
    if match is None:
        raise _UnknownScheme("a matrix is none of the reference's")
    exact = match / np.where(scale == 0, 1, scale)
    # An exporter may have folded a constant into the matrix.
    folded = exact * np.float32((exact * steps).sum(dtype=float) / (exact * exact).sum(dtype=float))
    for candidate in (exact, folded):
        near = np.abs(candidate - steps) <= _HALF_STEP
        if near.mean() >= 1 - _MOST_OFF:
            return np.where(near, candidate, steps).astype(np.float32)
    raise _UnknownScheme("a matrix is further from the reference's than rounding explains")
