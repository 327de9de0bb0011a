"""What Triton's ONNX Runtime backend demands of a config, given the graph.

Lint applies these rules, and so does the backend inside the embedded server, which gets a copy of
this file. They follow NVIDIA's backend as of release 24.10.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tritonproof.triton.config_fields import (
    Conflict,
    Fields,
    backend_dims,
    controls_of,
    fits,
    is_batched,
    names_of,
    state_pairs,
    states_of,
    type_of,
)

# The release whose rules apply when none is named.
NATIVE_RELEASE = "24.10"

_TYPE_NAMES = {"FLOAT": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64", "BFLOAT16": "BF16"}
_SERVED_TYPES = {"BOOL", "STRING", "FP16", "FP32", "FP64"} | {
    f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)
}
_FIRST_WITH_BF16 = "26.03"
_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}


class GraphTensor(NamedTuple):
    """An input or output of a graph."""

    name: str
    # A config's name for the type, without "TYPE_".
    data_type: str
    # -1 for a dynamic axis. None for a scalar and for an unknown rank, which Triton treats alike.
    shape: tuple[int, ...] | None


class GraphSignature(NamedTuple):
    """The inputs and outputs of a graph."""

    inputs: Sequence[GraphTensor]
    outputs: Sequence[GraphTensor]
    # Inputs that have an initialiser to fall back on.
    defaulted: Sequence[GraphTensor] = ()


def data_type(onnx_name: str) -> str:
    """Translate ONNX's name of an element type into a config's."""
    return _TYPE_NAMES.get(onnx_name.upper(), onnx_name.upper())


def optimisation_level(level: int) -> str:
    """Translate a config's `optimization.graph.level` into ONNX Runtime's name for it."""
    return _LEVELS.get(level, "ORT_ENABLE_ALL")


def session_tensor(argument: Any) -> GraphTensor:
    """Describe an input or output of an ONNX Runtime session."""
    shape = tuple(size if isinstance(size, int) else -1 for size in argument.shape)
    container, _, element = argument.type.removesuffix(")").partition("(")
    name = data_type(element) if container == "tensor" else argument.type
    return GraphTensor(argument.name, name, shape or None)


def session_signature(session: Any) -> GraphSignature:
    """Describe an ONNX Runtime session, whose output shapes are inferred, not only declared."""
    sides = (session.get_inputs(), session.get_outputs(), session.get_overridable_initializers())
    return GraphSignature(*([session_tensor(argument) for argument in side] for side in sides))


def can_batch(tensors: Sequence[GraphTensor]) -> bool:
    """Tell whether every tensor has a dynamic first axis."""
    return all((tensor.shape or ())[:1] == (-1,) for tensor in tensors)


def conflicts(
    config: Fields, graph: GraphSignature, release: str = NATIVE_RELEASE
) -> Iterator[Conflict]:
    """Hold a complete config against the graph."""
    inputs = [*graph.inputs, *graph.defaulted]
    # ONNX Runtime writes such a type as "seq(tensor(float))".
    if containers := [t for t in (*inputs, *graph.outputs) if "(" in t.data_type]:
        yield Conflict(
            f"'{containers[0].name}' is a {containers[0].data_type}, which is no tensor",
            "Export the graph with tensors alone as its inputs and outputs",
        )
        return
    for side, tensors in (("input", inputs), ("output", graph.outputs)):
        by_name = {tensor.name: tensor for tensor in tensors}
        for entry in config.get(side, []):
            name = entry.get("name", "")
            if name not in by_name:
                fix = f"Use one of its names: {', '.join(by_name)}"
                yield Conflict(f"the graph has no {side} '{name}'", fix)
                continue
            yield from _type_conflicts(side, type_of(entry), by_name[name], release)
            yield from _entry_conflicts(side, entry, by_name[name], config)
    yield from list(_control_conflicts(config, graph)) or _feeding_conflicts(config, graph)
    yield from _state_warnings(config, graph)


def _type_conflicts(
    role: str, declared: str, tensor: GraphTensor, release: str
) -> Iterator[Conflict]:
    what = f"{role} '{tensor.name}'"
    is_bf16 = tensor.data_type == "BF16"
    if tensor.data_type not in _SERVED_TYPES and not (is_bf16 and release >= _FIRST_WITH_BF16):
        yield Conflict(
            f"{what} is {tensor.data_type}, which the ONNX Runtime backend does not serve"
            + (f" before Triton {_FIRST_WITH_BF16}" if is_bf16 else ""),
            "Cast it to another type inside the graph",
        )
    # A type that was left out is for Triton's core to refuse.
    elif declared not in ("INVALID", tensor.data_type):
        yield Conflict(
            f"{what} is TYPE_{declared} in the config and {tensor.data_type} in the graph",
            f"Set its data_type to TYPE_{tensor.data_type}",
        )


def _entry_conflicts(
    side: str, entry: Fields, tensor: GraphTensor, config: Fields
) -> Iterator[Conflict]:
    what = f"{side} '{tensor.name}'"
    ragged = entry.get("allow_ragged_batch")
    scattered = {n for item in config.get("batch_output", []) for n in item.get("target_name", [])}
    if entry.get("optional") and (is_batched(config) or ragged):
        yield Conflict(
            f"{what} is optional, which ONNX Runtime models allow only without batching",
            "Drop `optional`, or set max_batch_size to 0 and allow no ragged batches",
        )
    elif ragged:
        if tensor.shape != (-1,):
            yield Conflict(
                f"{what} is ragged, so the graph gets one flat list, "
                f"but it has the shape {list(tensor.shape or ())}",
                "Export it with one dynamic axis, or drop allow_ragged_batch",
            )
    elif entry.get("dims") and not (side == "output" and tensor.name in scattered):
        yield from _shape_conflicts(side, backend_dims(entry), tensor, is_batched(config))


def _shape_conflicts(
    side: str, dims: list[int], tensor: GraphTensor, batched: bool
) -> Iterator[Conflict]:
    what = f"{side} '{tensor.name}'"
    if tensor.shape is None:
        if set(dims) - {1}:
            yield Conflict(
                f"{what} has dims {dims} in the config, and in the graph it is a scalar "
                "or has no known rank",
                "Set its dims to [1], or declare its shape in the graph",
            )
        return
    if batched and not can_batch([tensor]):
        yield Conflict(
            f"max_batch_size adds a batch axis, but {what} has the shape {list(tensor.shape)}",
            "Set max_batch_size to 0, or export with a dynamic first axis",
        )
        return
    wanted = list(tensor.shape[batched:])
    if dims == wanted or (side == "input" and fits(dims, wanted)):
        return
    why = ""
    if fits(dims, wanted):
        why = "; an output's dims cannot fix a dynamic axis"
    elif batched and wanted and len(dims) == len(wanted) + 1:
        why = "; the batch axis is implicit when max_batch_size is above 0"
    elif not batched and len(dims) == len(wanted) - 1:
        why = "; with max_batch_size 0, dims include the batch axis"
    yield Conflict(
        f"{what} has dims {dims} in the config and shape {list(tensor.shape)} in the graph{why}",
        f"Set its dims to {wanted or '[1], with reshape { shape: [] }'}",
    )


def _control_conflicts(config: Fields, graph: GraphSignature) -> Iterator[Conflict]:
    by_name = {tensor.name: tensor for tensor in graph.inputs}
    wanted = [-1, 1] if is_batched(config) else [1]
    for control in controls_of(config):
        what = f"the sequence control '{control.name}'"
        tensor = by_name.get(control.name)
        if tensor is None:
            fix = f"Remove it, or use one of the graph's names: {', '.join(by_name)}"
            yield Conflict(f"{what} is no input of the graph", fix)
        elif not fits(tensor.shape or (), wanted):
            problem = f"{what} has the shape {list(tensor.shape or ())} in the graph"
            yield Conflict(problem, f"Export it with the shape {wanted}")
        elif control.data_type not in ("INVALID", tensor.data_type):
            problem = f"{what} is {control.data_type} in the config and {tensor.data_type}"
            yield Conflict(f"{problem} in the graph", "Give both the same type")


def _feeding_conflicts(config: Fields, graph: GraphSignature) -> Iterator[Conflict]:
    """The backend only counts the inputs, so two mistakes can cancel out until a request comes."""
    entries = config.get("input", [])
    fed = [entry.get("name", "") for entry in entries if not entry.get("optional")]
    fed += [control.name for control in controls_of(config)]
    fed += [state.get("input_name", "") for state in states_of(config)]
    # A batch_input counts once, however many targets it has.
    count = len(fed) + len(config.get("batch_input", []))
    fed += [name for item in config.get("batch_input", []) for name in item.get("target_name", [])]
    needed = [tensor.name for tensor in graph.inputs]
    causes = list(_feeding_mistakes(config, graph, fed, needed))
    if count == len(needed):
        yield from (cause._replace(severity="warning") for cause in causes)
    else:
        problem = f"the config feeds {count} inputs, and the graph takes {len(needed)}"
        fix = "Feed each of the graph's inputs once, and give each batch_input one target_name"
        yield from causes or [Conflict(problem, fix)]


def _feeding_mistakes(
    config: Fields, graph: GraphSignature, fed: list[str], needed: list[str]
) -> Iterator[Conflict]:
    listed = names_of(config, "input")
    for name in (name for name in needed if name not in fed):
        if name in listed:
            problem = f"input '{name}' is optional, but the graph has no initialiser for it"
            yield Conflict(problem, "Drop `optional`, or give it an initialiser")
        else:
            yield Conflict(f"the graph's input '{name}' is not in the config", "Add it")
    controls = [control.name for control in controls_of(config)]
    for name in dict.fromkeys(fed):
        if fed.count(name) > 1:
            yield Conflict(f"the config feeds the input '{name}' twice", "Keep one")
        elif any(tensor.name == name for tensor in graph.defaulted):
            problem = f"input '{name}' has an initialiser in the graph, but is not optional"
            yield Conflict(problem, "Set `optional: true` on it, or leave it out")
        elif name not in (*needed, *listed, *controls):
            fix = f"Use one of its names: {', '.join(needed)}"
            yield Conflict(f"the graph has no input '{name}'", fix)


def _state_warnings(config: Fields, graph: GraphSignature) -> Iterator[Conflict]:
    """The backend checks none of this while it loads, and then fails every request."""
    outputs = [tensor.name for tensor in graph.outputs]
    for name in (name for name in state_pairs(config).values() if name not in outputs):
        problem = f"the graph has no output '{name}' for the state, so every request will fail"
        yield Conflict(problem, f"Use one of its names: {', '.join(outputs)}", "warning")
    made = [(state.get("input_name", ""), state) for state in states_of(config)]
    made += [
        (n, item) for item in config.get("batch_input", []) for n in item.get("target_name", [])
    ]
    types = {tensor.name: tensor.data_type for tensor in graph.inputs}
    for name, entry in made:
        if types.get(name, type_of(entry)) != type_of(entry):
            yield Conflict(
                f"'{name}' is TYPE_{type_of(entry)} in the config and {types[name]} in the graph, "
                "so every request will fail",
                "Give both the same type",
                "warning",
            )
