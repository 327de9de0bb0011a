"""Read what an ONNX file declares, and what ONNX Runtime makes of it, without its weights."""

import ast
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritonproof.errors import LoadRefused, first_line
from tritonproof.model_repository.config import Config
from tritonproof.tensors import Array, Signature, TensorInfo
from tritonproof.triton.graph_contract import (
    GraphSignature,
    GraphTensor,
    data_type,
    session_signature,
)
from tritonproof.triton.onnx_options import graph_optimisation

DEFAULT_FILE = "model.onnx"
# How ONNX Runtime says that the device has no code for an operator with those types.
NO_KERNEL = "NOT_IMPLEMENTED"
# On each node that torch exported: the modules that it ran inside, outermost first.
SCOPES_KEY = "pkg.torch.onnx.name_scopes"
# The attribute under which our exporter's wrapper holds the model.
_WRAPPER = "model."
# A constant with more values than this holds weights, and has no say in any shape.
_MAX_SHAPE_VALUES = 1024
_QUANTISED_OPS = {
    "DynamicQuantizeLinear",
    "QuantizeLinear",
    "MatMulInteger",
    "DynamicQuantizeMatMul",
}


@dataclass(frozen=True)
class GraphFacts:
    """What an ONNX file says about itself."""

    inputs: list[GraphTensor]
    # Inputs that have an initialiser to fall back on.
    defaulted: list[GraphTensor]
    outputs: list[GraphTensor]
    opset: int
    ir_version: int
    # For each external file, the size that it must reach.
    external_data: dict[str, int]
    precision: str


def graph_file(version: Path, config: Config) -> Path:
    """Return the file that Triton's ONNX Runtime backend would open in a version's folder."""
    path = version / config.get("default_model_filename", DEFAULT_FILE)
    return path / DEFAULT_FILE if path.is_dir() else path


def uses_onnx(config: Config, version: Path | None) -> bool:
    """Tell whether the config, or else the version's folder, points to an ONNX model."""
    if backend := config.get("backend") or config.get("platform"):
        return backend in ("onnxruntime", "onnxruntime_onnx")
    return version is not None and graph_file(version, config).is_file()


def load_graph(path: Path) -> Any:
    """Parse an ONNX file, and leave its external weights unread. Raises LoadRefused."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, OSError) as error:
        raise LoadRefused(f"not an ONNX file ({first_line(error)})") from error
    if not model.graph.output:
        raise LoadRefused("not an ONNX file (it holds no graph)")
    return model


def tensor_values(tensor: Any, folder: Path) -> Array:
    """Return the values of a graph's tensor, whose external data lies in `folder`.

    The onnx library refuses a file with several links, and versions share their weights that way.
    """
    import numpy as np
    import onnx

    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return onnx.numpy_helper.to_array(tensor)
    entry = {item.key: item.value for item in tensor.external_data}
    location = Path(entry.get("location", ""))
    if location.is_absolute() or ".." in location.parts:
        raise LoadRefused(f"the weights in '{location}' lie outside the model's folder")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return np.memmap(folder / location, dtype, "r", int(entry.get("offset", 0)), tuple(tensor.dims))


def read_facts(path: Path) -> GraphFacts:
    """Describe an ONNX file. Raises LoadRefused."""
    return facts_of(load_graph(path))


def facts_of(model: Any) -> GraphFacts:
    """Describe a parsed ONNX model."""
    import onnx

    graph = model.graph
    initialised = {tensor.name for tensor in graph.initializer}
    external: dict[str, int] = {}
    for tensor in _tensors(graph):
        entry = {item.key: item.value for item in tensor.external_data}
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            end = int(entry.get("offset", 0)) + int(entry.get("length", 0))
            location = entry.get("location", "")
            external[location] = max(end, external.get(location, 0))
    precision = "fp32"
    if any(node.op_type in _QUANTISED_OPS for node in graph.node):
        precision = "int8"
    elif any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer):
        precision = "fp16"
    return GraphFacts(
        [_described(value) for value in graph.input if value.name not in initialised],
        # Before IR version 4 every initialiser was listed as an input, and none could be fed.
        [_described(v) for v in graph.input if v.name in initialised and model.ir_version >= 4],
        [_described(value) for value in graph.output],
        max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0),
        model.ir_version,
        external,
        precision,
    )


def inferred_signature(model: Any, path: Path, config: Config) -> GraphSignature:
    """Describe the model from `path` as the backend sees it, or raise ONNX Runtime's refusal.

    The backend holds a config against the output shapes that ONNX Runtime infers, which can be
    narrower than the declared ones. To spare loading them, this turns the weights into inputs,
    which changes `model`.
    """
    declared = facts_of(model)
    _turn_weights_into_inputs(model.graph)
    try:
        found = _session_signature(model.SerializeToString(), path, config)
    except LoadRefused:
        # An operator may insist on a constant, so only the file itself can be called refused.
        return _session_signature(str(path), path, config)
    by_name = {tensor.name: tensor for tensor in (*found.inputs, *found.defaulted)}
    return GraphSignature(
        [by_name.get(tensor.name, tensor) for tensor in declared.inputs],
        found.outputs,
        [by_name.get(tensor.name, tensor) for tensor in declared.defaulted],
    )


def read_signature(path: Path) -> Signature:
    """Return the inputs and outputs that a config must list for an ONNX file.

    Triton serves a scalar as [1], and wants the output shapes that ONNX Runtime infers.
    """

    def described(tensors: Sequence[GraphTensor]) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(t.name, t.data_type, t.shape or (1,)) for t in tensors)

    model = load_graph(path)
    graph: GraphFacts | GraphSignature = facts_of(model)
    # A file that does not load here may load on a GPU. Lint and the server say which.
    with suppress(LoadRefused):
        graph = inferred_signature(model, path, {})
    return Signature(described(graph.inputs), described(graph.outputs))


def module_scopes(entry: str) -> set[str]:
    """Return the torch modules that a node's entry under SCOPES_KEY names."""
    with suppress(ValueError, SyntaxError):
        # The last is the operator's own name.
        return {scope.removeprefix(_WRAPPER) for scope in ast.literal_eval(entry)[1:-1]}
    return set()


def _turn_weights_into_inputs(graph: Any) -> None:
    from onnx.helper import make_tensor_value_info

    inputs = {value.name for value in graph.input}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if math.prod(tensor.dims) > _MAX_SHAPE_VALUES:
            if tensor.name not in inputs:
                value = make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims))
                graph.input.append(value)
            del graph.initializer[index]


def _session_signature(source: str | bytes, path: Path, config: Config) -> GraphSignature:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    level = graph_optimisation(config)
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(path.parent)
    )
    try:
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise LoadRefused(first_line(error)) from error
    return session_signature(session)


def _tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors(attribute.g)


def _described(value: Any) -> GraphTensor:
    import onnx

    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in tensor.shape.dim)
    element = data_type(onnx.TensorProto.DataType.Name(tensor.elem_type))
    return GraphTensor(value.name, element, shape or None)
