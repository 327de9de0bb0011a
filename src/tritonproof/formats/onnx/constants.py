"""Find the constants in an ONNX file that may decide what is done with an input."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tritonproof.core.constants import Constant, Rank
from tritonproof.formats import graph_constants
from tritonproof.formats.graph_constants import Operation
from tritonproof.model_repository.onnx_graph import load_graph, tensor_values

# The attributes in which the operators for tables list categories, and the cells that they replace.
_LISTING = (
    *("keys_strings", "keys_int64s", "keys_floats", "cats_strings", "cats_int64s", "stopwords"),
    *("replaced_value_float", "replaced_value_int64"),
)


def onnx_constants(path: Path, label: str) -> Iterator[Constant]:
    """Yield them from the graph and from its branches. Raises LoadRefused."""
    from onnx.helper import get_attribute_value

    model = load_graph(path)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    inputs = [value.name for value in model.graph.input if value.name not in stored]
    literals: dict[str, Sequence[Any]] = {}
    operations = []
    for node in _nodes(model.graph, stored):
        operations.append(Operation(node.op_type, node.input, node.output))
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.HasField("t"):
                stored[node.output[0]] = attribute.t
            elif node.op_type == "Constant":
                literals[node.output[0]] = _as_list(get_attribute_value(attribute))
            elif attribute.name in _LISTING:
                values = _as_list(get_attribute_value(attribute))
                yield from graph_constants.listed(values, label, Rank.LISTED, "value")
            elif attribute.name == "nodes_values":
                yield from graph_constants.tree_thresholds(attribute.floats, label)

    def small_tensor(name: str) -> Sequence[Any]:
        if name in stored and math.prod(stored[name].dims) <= graph_constants.MOST_VALUES:
            return tensor_values(stored[name], path.parent).ravel().tolist()
        return literals.get(name, ())

    yield from graph_constants.compared_constants(operations, inputs, small_tensor, label)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _nodes(graph: Any, stored: dict[str, Any]) -> Iterator[Any]:
    for node in graph.node:
        for branch in (each.g for each in node.attribute if each.HasField("g")):
            stored.update({tensor.name: tensor for tensor in branch.initializer})
            yield from _nodes(branch, stored)
        yield node
