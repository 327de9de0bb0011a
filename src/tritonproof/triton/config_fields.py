"""Read the fields of a model config that several rules need, and say what is wrong with one.

A config is in its JSON form. Triton's own copy spells out every default and protobuf's leaves
them out, so everything here takes both. The embedded server gets a copy of this file, which
therefore uses the standard library alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Fields = Mapping[str, Any]
Severity = Literal["error", "warning"]

# Our backend ends a refusal with this when the native backend would have served the model.
OUR_LIMIT = "This is a limit of the embedded server of tritonproof, and no fault of the model"
SEQUENCE_ID = "CONTROL_SEQUENCE_CORRID"
# The field that holds a flag's two values, and the type of tensor that it implies.
FLAG_FIELDS = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}


class Conflict(NamedTuple):
    """A rule that a config breaks. With an error Triton refuses the model; a warning loads."""

    problem: str
    fix: str
    severity: Severity = "error"


class Control(NamedTuple):
    """A tensor that the sequence batcher adds to each request."""

    name: str
    kind: str
    data_type: str
    fields: Fields


def errors_among(conflicts: Iterator[Conflict]) -> list[Conflict]:
    """Keep the conflicts that stop a model from loading."""
    return [conflict for conflict in conflicts if conflict.severity == "error"]


def is_batched(config: Fields) -> bool:
    """Tell whether Triton puts a batch axis in front of the config's dims."""
    return int(config.get("max_batch_size", 0)) > 0


def names_of(config: Fields, side: str) -> list[str]:
    """List the names on the config's "input" or "output" side."""
    return [entry.get("name", "") for entry in config.get(side, [])]


def type_of(entry: Fields) -> str:
    """Return an entry's data type without "TYPE_", which is INVALID if it has none."""
    return entry.get("data_type", "TYPE_INVALID").removeprefix("TYPE_")


def dims_of(entry: Fields) -> list[int]:
    """Return an entry's dims as numbers. Protobuf writes them as strings."""
    return [int(size) for size in entry.get("dims", [])]


def backend_dims(entry: Fields) -> list[int]:
    """Return the dims that the backend sees, which are those of the reshape if there is one."""
    if "reshape" in entry:
        return [int(size) for size in entry["reshape"].get("shape", [])]
    return dims_of(entry)


def fits(sizes: Sequence[int], pattern: Sequence[int]) -> bool:
    """Tell whether the sizes match the pattern, in which -1 stands for any size."""
    return len(sizes) == len(pattern) and all(
        wanted in (-1, size) for size, wanted in zip(sizes, pattern, strict=True)
    )


def parameters_of(config: Fields) -> dict[str, str]:
    """Return the config's `parameters` as plain strings."""
    return {key: item.get("string_value", "") for key, item in config.get("parameters", {}).items()}


def controls_of(config: Fields) -> list[Control]:
    """List the control tensors of the config's sequence batcher."""
    controls = []
    for tensor in config.get("sequence_batching", {}).get("control_input", []):
        for control in tensor.get("control", []):
            kind = control.get("kind", "CONTROL_SEQUENCE_START")
            implied = (name for field, name in FLAG_FIELDS.items() if control.get(field))
            data_type = type_of(control) if kind == SEQUENCE_ID else next(implied, "INVALID")
            controls.append(Control(tensor.get("name", ""), kind, data_type, control))
    return controls


def states_of(config: Fields) -> list[Fields]:
    """List the implicit states of the config's sequence batcher."""
    return list(config.get("sequence_batching", {}).get("state", []))


def state_pairs(config: Fields) -> dict[str, str]:
    """Map the input of each implicit state to the output that the config says feeds it."""
    return {s.get("input_name", ""): s.get("output_name", "") for s in states_of(config)}


def crossed_states(config: Fields) -> Iterator[Conflict]:
    """Warn if Triton would feed a state from another output than the config names.

    Triton's core ignores the config's pairs. It sorts the input names and the output names,
    each on their own, and pairs them by position.
    """
    pairs = state_pairs(config)
    for name, output in zip(sorted(pairs), sorted(pairs.values()), strict=True):
        if pairs[name] != output:
            yield Conflict(
                f"with a native backend, the state input '{name}' gets the output '{output}' and "
                f"not '{pairs[name]}', since Triton pairs states by sorting their names",
                "Check the pairs, and name the tensors so that inputs and outputs sort alike",
                "warning",
            )
            return


def asks_for_gpu(group: Fields) -> bool:
    """Tell whether an instance group cannot load on a server that has no GPU."""
    kind = group.get("kind", "KIND_AUTO")
    return kind == "KIND_GPU" or (kind == "KIND_AUTO" and bool(group.get("gpus")))


def may_use_gpu(config: Fields) -> bool:
    """Tell whether the model would get a GPU on a server that has one."""
    groups = config.get("instance_group") or [{}]
    return any(group.get("kind", "KIND_AUTO") in ("KIND_AUTO", "KIND_GPU") for group in groups)
