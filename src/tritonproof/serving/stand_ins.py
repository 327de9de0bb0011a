"""Fit an ONNX file to the config of a model that cannot run here, such as a TensorRT plan."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError, LoadRefused
from tritonproof.model_repository import onnx_graph
from tritonproof.model_repository.config import Config
from tritonproof.model_repository.layout import ModelFolder, stage_owner
from tritonproof.tensors import numpy_type
from tritonproof.triton import graph_contract, onnx_completion
from tritonproof.triton.config_fields import backend_dims, errors_among, is_batched, type_of
from tritonproof.triton.graph_contract import GraphSignature, GraphTensor

# What clients and schedulers see. The other fields speak to the backend that is not run.
_KEPT_FIELDS = (
    *("name", "max_batch_size", "input", "output", "batch_input", "batch_output"),
    *("version_policy", "dynamic_batching", "sequence_batching", "response_cache"),
)
_TENSORRT_ONLY = ("is_shape_tensor", "is_non_linear_format_io")


@dataclass(frozen=True)
class StandIn:
    """An ONNX file, and the config under which it takes and gives what the model would."""

    path: Path
    config: Config

    @classmethod
    def of(cls, folder: ModelFolder, path: Path) -> "StandIn":
        """Raise InputError unless the file fits the model's config."""
        what = f"{path} cannot stand in for '{folder.name}'"
        if stage_owner(folder.name) or folder.readable_manifest(folder.current_version()):
            raise InputError(f"{what}: an export of ours runs as it is. Leave --stand-in out.")
        try:
            graph = onnx_graph.inferred_signature(onnx_graph.load_graph(path), path, {})
        except LoadRefused as error:
            raise InputError(f"{what}: {error}.") from error
        config = {key: value for key, value in folder.config().items() if key in _KEPT_FIELDS}
        config |= {"backend": "onnxruntime", "instance_group": [{"kind": "KIND_CPU", "count": 1}]}
        config = onnx_completion.completed(config, graph)
        # A plan has its own types and fixes sizes that its source left open, so only a name, a
        # rank or two sizes that are both fixed can disagree.
        sides = []
        for side, tensors in (("input", graph.inputs), ("output", graph.outputs)):
            own = {tensor.name: tensor for tensor in tensors}
            config[side] = [_narrowed(each, own, is_batched(config)) for each in config[side]]
            entries = {entry["name"]: entry for entry in config[side]}
            sides.append([_as_declared(each, entries, is_batched(config)) for each in tensors])
        if conflicts := errors_among(graph_contract.conflicts(config, GraphSignature(*sides))):
            raise InputError(
                f"{what}: {conflicts[0].problem}. Give the file that it was built from."
            )
        return cls(path, config)

    def write(self, folder: Path) -> None:
        """Write the graph into a version's folder, with the config's types and sizes."""
        import onnx

        model = onnx.load(self.path)
        for side, values in (("input", model.graph.input), ("output", model.graph.output)):
            entries = {entry["name"]: entry for entry in self.config[side]}
            for value in values:
                if value.name in entries:
                    _declare(model.graph, value, entries[value.name], side, is_batched(self.config))
        onnx.save(model, folder / onnx_graph.DEFAULT_FILE, save_as_external_data=True)


def _narrowed(entry: Config, own: dict[str, GraphTensor], batched: bool) -> Config:
    """Fix each size that the config leaves open and the graph does not."""
    entry = {key: value for key, value in entry.items() if key not in _TENSORRT_ONLY}
    tensor = own.get(entry["name"])
    sizes = (tensor.shape or ())[batched:] if tensor else ()
    dims = backend_dims(entry)
    if "reshape" in entry or len(sizes) != len(dims):
        return entry
    return entry | {"dims": [a if a > 0 else b for a, b in zip(dims, sizes, strict=True)]}


def _as_declared(tensor: GraphTensor, entries: dict[str, Config], batched: bool) -> GraphTensor:
    """Describe a tensor as `_declare` leaves it."""
    entry = entries.get(tensor.name)
    if entry is None:
        return tensor
    dims = [-1, *backend_dims(entry)] if batched else backend_dims(entry)
    shape = tensor.shape
    if shape and len(shape) == len(dims):
        shape = tuple(own if own > 0 else size for own, size in zip(shape, dims, strict=True))
    return GraphTensor(tensor.name, type_of(entry), shape)


def _declare(graph: Any, value: Any, entry: Config, side: str, batched: bool) -> None:
    import numpy as np
    from onnx import helper

    tensor = value.type.tensor_type
    for axis, size in zip(tensor.shape.dim[batched:], backend_dims(entry), strict=False):
        if size > 0:
            axis.dim_value = size
    wanted = helper.np_dtype_to_tensor_dtype(np.dtype(numpy_type(type_of(entry))))
    if wanted == tensor.elem_type:
        return
    inner = f"{value.name}/own-type"
    _rename(graph, value.name, inner)
    if side == "input":
        graph.node.insert(0, helper.make_node("Cast", [value.name], [inner], to=tensor.elem_type))
    else:
        graph.node.append(helper.make_node("Cast", [inner], [value.name], to=wanted))
    tensor.elem_type = wanted


def _rename(graph: Any, old: str, new: str) -> None:
    for info in graph.value_info:
        if info.name == old:
            info.name = new
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, old, new)
