"""Read how a graph is quantised, and undo the rounding of one that is quantised dynamically.

Activations then stay floats. A weight that is the reference's but for its rounding gets the
reference's value, and any other keeps its own. What still differs from the reference is no noise.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
from onnx import helper, numpy_helper

from tritonproof.core.artifact import Quantisation, UnknownScheme
from tritonproof.core.weight_matching import likest
from tritonproof.model_repository.onnx_graph import load_graph, tensor_values
from tritonproof.tensors import Array

_BYTE_TYPES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
# Rounding moves a weight by half a step at most.
_HALF_STEP = 0.51
# With more of a matrix further off, it was quantised in some other way, such as GPTQ.
_MOST_OFF = 0.2
# Protobuf holds 2 GiB, and each weight grows to four bytes.
_MAX_WEIGHTS = 400_000_000


def quantisation_of(graphs: Sequence[Any]) -> Quantisation:
    """Read the scheme from the graphs of one artifact."""
    tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    nodes = [node for graph in graphs for node in graph.node]
    weights = {n for n, t in tensors.items() if t.data_type in _BYTE_TYPES and len(t.dims) > 1}
    by_channel = {
        node.input[1]
        for node in nodes
        if node.op_type == "MatMulInteger"
        and node.input[-1] in tensors
        and tensors[node.input[-1]].dims
    }
    return Quantisation(
        is_quantised=bool(weights) or any("Quantize" in node.op_type for node in nodes),
        has_weights=bool(weights),
        by_channel=weights <= by_channel,
        may_clip=any(node.op_type == "QuantizeLinear" for node in nodes),
    )


def dequantised_graph(path: Path, own: Mapping[tuple[int, ...], list[Array]]) -> bytes:
    """Return the file's graph with its rounding undone. `own` are the reference's matrices."""
    model = load_graph(path)
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    products = [node for node in graph.node if node.op_type == "MatMulInteger"]
    sizes = (np.prod(stored[node.input[1]].dims) for node in products if node.input[1] in stored)
    if sum(sizes) > _MAX_WEIGHTS:
        raise UnknownScheme("it is too large")
    scales = _weight_scales(onnx_ir.from_proto(model).graph)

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
            raise UnknownScheme(f"it uses {node.op_type}")
        else:
            nodes.append(node)
    # The declared types of what used to be integers no longer hold.
    rebuilt = helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    model.graph.CopyFrom(rebuilt)
    return bytes(model.SerializeToString())


def _weight_scales(graph: onnx_ir.Graph) -> dict[str | None, Any]:
    """For each integer product, the stored scale that its result is multiplied by after a cast."""
    scales = {}
    for node in graph:
        if node.op_type != "MatMulInteger" or not _is_stored(node.inputs[1]):
            continue
        users = (user for cast in node.successors() for user in cast.successors())
        factors = (each for user in users for each in user.predecessors() if each.op_type == "Mul")
        for scale in (value for factor in factors for value in factor.inputs):
            if scale and _is_stored(scale):
                scales[node.outputs[0].name] = scale.name
    return scales


def _is_stored(value: onnx_ir.Value | None) -> bool:
    return value is not None and value.is_initializer()


def _unrounded(steps: Array, scale: Array, own: Mapping[tuple[int, ...], list[Array]]) -> Array:
    """The reference's matrix in units of the scale, wherever it rounds to the stored value."""
    match = likest(steps, own.get(steps.shape, ()))
    if match is None:
        raise UnknownScheme("a matrix is none of the reference's")
    exact = match / np.where(scale == 0, 1, scale)
    # An exporter may have folded a constant into the matrix.
    folded = exact * np.float32((exact * steps).sum(dtype=float) / (exact * exact).sum(dtype=float))
    for candidate in (exact, folded):
        near = np.abs(candidate - steps) <= _HALF_STEP
        if near.mean() >= 1 - _MOST_OFF:
            return np.where(near, candidate, steps).astype(np.float32)
    raise UnknownScheme("a matrix is further from the reference's than rounding explains")
