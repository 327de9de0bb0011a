"""Seeded random mutations of an ONNX graph.

Each kind takes a graph, a random generator and a sample of inputs. It changes the graph in place
and returns a description, or raises NotApplicable if the graph has nothing of that kind to change.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.mutation.ground_truth import run_graph

_ACTIVATIONS = ("Relu", "LeakyRelu", "Gelu", "Tanh", "Sigmoid", "Elu", "HardSwish", "Identity")
_OPERATOR_FAMILIES = (
    _ACTIVATIONS,
    ("Add", "Sub", "Mul", "Div", "Max"),
    ("Softmax", "LogSoftmax", "Hardmax"),
    ("ReduceMean", "ReduceSum", "ReduceMax"),
    ("MaxPool", "AveragePool"),
)
_ATTRIBUTE_VALUES = {
    "LayerNormalization": {"epsilon": (1e-6, 1e-5, 1e-4, 1e-3, 1e-2)},
    "BatchNormalization": {"epsilon": (1e-6, 1e-4, 1e-3, 1e-2)},
    "Gelu": {"approximate": ("tanh",)},
    "LeakyRelu": {"alpha": (0.01, 0.09, 0.2)},
    "Softmax": {"axis": (0, 1, -2)},
    "Gemm": {"alpha": (0.5, 0.99, 1.001), "beta": (0.0, 0.99, 2.0)},
    "Conv": {"pads": ((0, 0, 2, 2), (2, 2, 0, 0), (0, 1, 2, 1))},
    "MaxPool": {"pads": ((0, 0, 1, 1), (0, 0, 2, 2)), "ceil_mode": (1,)},
}
_CLIPPED_OPERATORS = (*_ACTIVATIONS, "Conv", "Gemm", "MatMul", "LayerNormalization", "Softmax")
_CLIPPED_SHARES = (0.01, 0.002, 0.0005)
_CALIBRATION_BATCHES = 128
_WEIGHT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8)


class NotApplicable(Exception):
    """The graph has nothing that this kind of mutation changes."""


def _pick(random, choices):
    if not choices:
        raise NotApplicable
    return choices[random.integers(len(choices))]


def _signed_size(random, low, high):
    """Every order of magnitude between the bounds is as likely as any other."""
    return _pick(random, (-1, 1)) * low * (high / low) ** random.random()


def _weights(model):
    return [tensor for tensor in model.graph.initializer if tensor.data_type in _WEIGHT_TYPES]


def _tables(model):
    looked_up = {node.input[0] for node in model.graph.node if node.op_type == "Gather"}
    return [t for t in _weights(model) if t.name in looked_up and len(t.dims) == 2]


def _read(tensor):
    return numpy_helper.to_array(tensor).astype(np.float64)


def _write(tensor, values):
    kind = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
    if kind.kind == "i":
        values = values.round()
    limits = np.iinfo(kind) if kind.kind == "i" else np.finfo(kind)
    stored = np.asarray(values).clip(limits.min, limits.max).astype(kind)
    tensor.CopyFrom(numpy_helper.from_array(stored, tensor.name))


def _weight_value(model, random, sample):
    tensor = _pick(random, [t for t in _weights(model) if np.prod(t.dims) > 1])
    values = _read(tensor)
    index = tuple(int(random.integers(size)) for size in values.shape)
    amount = _signed_size(random, 1e-3, 10) * values.std()
    values[index] += amount
    _write(tensor, values)
    return f"{amount:+.3g} added to {tensor.name}{list(index)}"


def _weight_row(model, random, sample):
    tensor = _pick(random, [t for t in _weights(model) if len(t.dims) > 1])
    values = _read(tensor)
    row = random.integers(len(values))
    factor = _pick(random, (0, -1, 1 + _signed_size(random, 1e-3, 1)))
    values[row] *= factor
    _write(tensor, values)
    return f"row {row} of {tensor.name} multiplied by {factor:.5g}"


def _scale_one_of(tensors, random):
    tensor = _pick(random, tensors)
    factor = 1 + _signed_size(random, 1e-3, 1)
    _write(tensor, _read(tensor) * factor)
    return f"{tensor.name} multiplied by {factor:.5g}"


def _weight_tensor(model, random, sample):
    return _scale_one_of([t for t in _weights(model) if np.prod(t.dims) > 1], random)


def _constant(model, random, sample):
    return _scale_one_of([t for t in _weights(model) if np.prod(t.dims) == 1], random)


def _table_rows_zeroed(model, random, sample):
    tensor = _pick(random, _tables(model))
    values = _read(tensor)
    count = min(_pick(random, (1, 10, 100)), len(values) // 2)
    start = random.integers(len(values) - count + 1)
    values[start : start + count] = 0
    _write(tensor, values)
    return f"rows {start} to {start + count - 1} of {tensor.name} zeroed"


def _table_rows_swapped(model, random, sample):
    tensor = _pick(random, _tables(model))
    values = _read(tensor)
    rows = random.choice(len(values), 2, replace=False)
    values[rows] = values[rows[::-1]]
    _write(tensor, values)
    return f"rows {rows[0]} and {rows[1]} of {tensor.name} swapped"


def _operator(model, random, sample):
    families = {name: family for family in _OPERATOR_FAMILIES for name in family}
    node = _pick(random, [node for node in model.graph.node if node.op_type in families])
    old = node.op_type
    node.op_type = _pick(random, [name for name in families[old] if name != old])
    known = onnx.defs.get_schema(node.op_type).attributes
    _keep_attributes(node, lambda name: name in known)
    return f"{old} {node.name} replaced by {node.op_type}"


def _attribute(model, random, sample):
    node = _pick(random, [node for node in model.graph.node if node.op_type in _ATTRIBUTE_VALUES])
    changed, values = _pick(random, list(_ATTRIBUTE_VALUES[node.op_type].items()))
    value = _pick(random, values)
    _keep_attributes(node, lambda name: name != changed)
    node.attribute.append(helper.make_attribute(changed, value))
    return f"{changed} of {node.op_type} {node.name} set to {value}"


def _keep_attributes(node, wanted):
    kept = [attribute for attribute in node.attribute if wanted(attribute.name)]
    del node.attribute[:]
    node.attribute.extend(kept)


def _clipped_activation(model, random, sample):
    nodes = model.graph.node
    place = _pick(random, [n for n, node in enumerate(nodes) if node.op_type in _CLIPPED_OPERATORS])
    node = nodes[place]
    name = node.output[0]
    batches = run_graph(model, sample[:_CALIBRATION_BATCHES], name)
    values = np.concatenate([batch.ravel() for batch in batches])
    share = _pick(random, _CLIPPED_SHARES)
    limit = np.asarray(np.quantile(values.astype(np.float64), 1 - share), values.dtype)
    node.output[0] = f"{name}_before"
    model.graph.initializer.append(numpy_helper.from_array(limit, f"{name}_limit"))
    nodes.insert(place + 1, helper.make_node("Min", [node.output[0], f"{name}_limit"], [name]))
    return f"top {share:.2%} of {node.op_type} {node.name} clipped, at {limit:.4g}"


KINDS = {
    "weight value": _weight_value,
    "weight row": _weight_row,
    "weight tensor": _weight_tensor,
    "constant": _constant,
    "table rows zeroed": _table_rows_zeroed,
    "table rows swapped": _table_rows_swapped,
    "operator": _operator,
    "attribute": _attribute,
    "clipped activation": _clipped_activation,
}


def mutate(honest, seed, sample):
    """Return a mutated copy of the graph, the kind of mutation, and a description of it.

    Every kind that applies to the graph is equally likely.
    """
    random = np.random.default_rng(seed)
    mutant = onnx.ModelProto.FromString(honest.SerializeToString())
    while True:
        kind = _pick(random, list(KINDS))
        try:
            return mutant, kind, KINDS[kind](mutant, random, sample)
        except NotApplicable:
            continue
