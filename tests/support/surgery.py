"""Edits to an ONNX graph. Each changes the graph in place and returns it."""

import numpy as np
import onnx
from onnx import numpy_helper

from tritonproof.model_repository.onnx_graph import SCOPES_KEY

_CONSTANTS = """
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    first_axis = Constant<value_ints = [0]>()
    last_axis = Constant<value_ints = [1]>()
"""


def _nodes(model, text):
    known = {name for node in model.graph.node for name in node.output}
    lines = [line for line in (_CONSTANTS + text).splitlines() if line.strip()]
    return [node for node in map(onnx.parser.parse_node, lines) if node.output[0] not in known]


def _rename_reads(model, old, new):
    for node in model.graph.node:
        node.input[:] = [new if name == old else name for name in node.input]


def _prepend(model, nodes):
    rest = list(model.graph.node)
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend([*nodes, *rest])
    return model


def before(model, text, **replacements):
    """Run `text` first, and have the graph read `replacements` in place of its inputs."""
    for old, new in replacements.items():
        _rename_reads(model, old, new)
    return _prepend(model, _nodes(model, text))


def after(model, text):
    """`text` makes the outputs anew from `start` and `end`."""
    for node in model.graph.node:
        node.output[:] = [name.removesuffix("_logits") for name in node.output]
    model.graph.node.extend(_nodes(model, text))
    return model


def nodes_in(model, module, op_type):
    return [
        node
        for node in model.graph.node
        if node.op_type == op_type
        and any(p.key == SCOPES_KEY and f"{module}'" in p.value for p in node.metadata_props)
    ]


def change_tensor(model, name, change):
    [tensor] = [tensor for tensor in model.graph.initializer if tensor.name.endswith(name)]
    values = numpy_helper.to_array(tensor)
    del model.graph.value_info[:]
    tensor.CopyFrom(
        numpy_helper.from_array(change(values.copy()).astype(values.dtype), tensor.name)
    )
    return model


def change_linear(model, module, change):
    [node] = nodes_in(model, module, "MatMul")
    return change_tensor(model, node.input[1], change)


def round_weights(model, mantissa_bits):
    dropped = 23 - mantissa_bits
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) == 2:
            bits = numpy_helper.to_array(tensor).view(np.int32)
            rounded = (bits + (1 << dropped - 1)) >> dropped << dropped
            tensor.CopyFrom(numpy_helper.from_array(rounded.view(np.float32), tensor.name))
    return model


def set_attribute(model, op_type, name, value):
    for node in model.graph.node:
        if node.op_type == op_type:
            kept = [attribute for attribute in node.attribute if attribute.name != name]
            del node.attribute[:]
            node.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])
    return model


def added(index, amount):
    def change(values):
        values[index] += amount
        return values

    return change


def retype_inputs(model, element_type):
    names = [value.name for value in model.graph.input]
    for value in model.graph.input:
        value.type.tensor_type.elem_type = element_type
    casts = "\n".join(f"wide_{name} = Cast<to = 7>({name})" for name in names)
    return before(model, casts, **{name: f"wide_{name}" for name in names})


def fix_axis(model, axis, size):
    for value in [*model.graph.input, *model.graph.output]:
        value.type.tensor_type.shape.dim[axis].dim_value = size
    return model


def rename(model, **names):
    for value in [*model.graph.input, *model.graph.output, *model.graph.value_info]:
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return model


def drop_input(model, name):
    before(model, "all_zero = Mul(input_ids, zero)", **{name: "all_zero"})
    model.graph.input.remove(next(value for value in model.graph.input if value.name == name))
    return model


def edit_file(path, change):
    onnx.save(change(onnx.load(path)), path)
