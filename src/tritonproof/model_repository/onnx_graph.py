"""What an ONNX file declares, read without its external weights."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritonproof.errors import LoadRefused, first_line
from tritonproof.model_repository.config import Config
from tritonproof.tensors import Signature, TensorInfo
from tritonproof.triton.graph_contract import GraphTensor, data_type

DEFAULT_FILE = "model.onnx"
# On each node that torch exported: the modules that it ran inside, outermost first.
SCOPES_KEY = "pkg.torch.onnx.name_scopes"
# The attribute under which our exporter's wrapper holds the model.
_WRAPPER = "model."
_QUANTISED_OPS = {
    "DynamicQuantizeLinear",
    "QuantizeLinear",
    "MatMulInteger",
    "DynamicQuantizeMatMul",
}


@dataclass(frozen=True)
class GraphFacts:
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
    """The file that Triton's ONNX Runtime backend would open."""
    path = version / config.get("default_model_filename", DEFAULT_FILE)
    return path / DEFAULT_FILE if path.is_dir() else path


def uses_onnx(config: Config, version: Path | None) -> bool:
    if backend := config.get("backend") or config.get("platform"):
        return backend in ("onnxruntime", "onnxruntime_onnx")
    return version is not None and graph_file(version, config).is_file()


def load_graph(path: Path) -> Any:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, OSError) as error:
        raise LoadRefused(f"not an ONNX file ({first_line(error)})") from error
    if not model.graph.output:
        raise LoadRefused("not an ONNX file (it holds no graph)")
    return model


def read_facts(path: Path) -> GraphFacts:
    import onnx

    model = load_graph(path)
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
        [_described(value) for value in graph.input if value.name in initialised],
        [_described(value) for value in graph.output],
        max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0),
        model.ir_version,
        external,
        precision,
    )


def read_signature(path: Path) -> Signature:
    def described(tensors: list[GraphTensor]) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(t.name, t.data_type, t.shape or ()) for t in tensors)

    graph = read_facts(path)
    return Signature(described(graph.inputs), described(graph.outputs))


def module_scopes(entry: str) -> set[str]:
    """The torch modules that a node's entry under SCOPES_KEY names."""
    with suppress(ValueError, SyntaxError):
        # The last is the operator's own name.
        return {scope.removeprefix(_WRAPPER) for scope in ast.literal_eval(entry)[1:-1]}
    return set()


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
