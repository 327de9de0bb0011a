"""What Triton's ONNX Runtime backend demands of a config, given the graph.

Lint imports this, and so does the backend inside the managed server, which gets a copy of the
file. So it uses the standard library alone, and a config is the JSON form that Triton gives out.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_TYPE_NAMES = {"FLOAT": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64", "BFLOAT16": "BF16"}
_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}


class GraphTensor(NamedTuple):
    name: str
    # A config's name for the type, without "TYPE_".
    data_type: str
    # -1 for a dynamic axis; None when the graph gives no rank.
    shape: tuple[int, ...] | None


class Conflict(NamedTuple):
    problem: str
    fix: str


def data_type(onnx_name: str) -> str:
    return _TYPE_NAMES.get(onnx_name.upper(), onnx_name.upper())


def optimisation_level(level: int) -> str:
    return _LEVELS.get(level, "ORT_ENABLE_ALL")


def session_tensor(argument: Any) -> GraphTensor:
    """Describe an input or output of an ONNX Runtime session."""
    shape = tuple(size if isinstance(size, int) else -1 for size in argument.shape)
    element = argument.type.removeprefix("tensor(").removesuffix(")")
    return GraphTensor(argument.name, data_type(element), shape or None)


def can_batch(tensors: Sequence[GraphTensor]) -> bool:
    return all(tensor.shape is None or tensor.shape[:1] == (-1,) for tensor in tensors)


def conflicts(
    config: Mapping[str, Any],
    inputs: Sequence[GraphTensor],
    outputs: Sequence[GraphTensor],
    defaulted: Sequence[GraphTensor] = (),
) -> Iterator[Conflict]:
    """`defaulted` are inputs with an initialiser, which a config may list or leave out."""
    batched = int(config.get("max_batch_size", 0)) > 0
    for side, tensors in (("input", [*inputs, *defaulted]), ("output", outputs)):
        by_name = {tensor.name: tensor for tensor in tensors}
        for entry in config.get(side, []):
            if tensor := by_name.get(entry.get("name", "")):
                yield from _tensor_conflicts(side, entry, tensor, batched)
            else:
                yield Conflict(
                    f"the graph has no {side} '{entry.get('name', '')}'",
                    f"Use one of its names: {', '.join(by_name)}",
                )


def _tensor_conflicts(
    side: str, entry: Mapping[str, Any], tensor: GraphTensor, batched: bool
) -> Iterator[Conflict]:
    what = f"{side} '{tensor.name}'"
    declared_type = entry.get("data_type")
    if declared_type not in (None, "TYPE_INVALID", f"TYPE_{tensor.data_type}"):
        yield Conflict(
            f"{what} is {declared_type} in the config and {tensor.data_type} in the graph",
            f"Set its data_type to TYPE_{tensor.data_type}",
        )
    if tensor.shape is None or not entry.get("dims") or entry.get("allow_ragged_batch"):
        return
    if batched and not can_batch([tensor]):
        yield Conflict(
            f"max_batch_size adds a batch axis, but {what} has the shape {list(tensor.shape)}",
            "Set max_batch_size to 0, or export with a dynamic first axis",
        )
        return
    sizes = entry["reshape"].get("shape", []) if "reshape" in entry else entry["dims"]
    dims, wanted = [int(size) for size in sizes], list(tensor.shape[batched:])
    if len(dims) != len(wanted) or any(w not in (-1, d) for d, w in zip(dims, wanted, strict=True)):
        why = ""
        if len(dims) - len(wanted) == (1 if batched else -1):
            why = (
                "; the batch axis is implicit when max_batch_size is above 0"
                if batched
                else "; with max_batch_size 0, dims include the batch axis"
            )
        yield Conflict(
            f"{what} has dims {dims} in the config "
            f"and shape {list(tensor.shape)} in the graph{why}",
            f"Set its dims to {wanted}",
        )
