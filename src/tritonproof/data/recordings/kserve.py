"""Read the bodies of KServe v2 inference requests, as JSON Lines or as one JSON list."""

from collections.abc import Iterator
from typing import Any

from tritonproof.data.recordings.json_stream import JsonStream
from tritonproof.data.recordings.json_tensors import checked_shape, flat_values, naming
from tritonproof.data.recordings.requests import RecordedTensor, Tensors
from tritonproof.data.recordings.store import RecordedStep

INPUTS = "inputs"
# The server reads these itself, and no model sees them.
_SERVERS_PARAMETERS = (
    "sequence_id",
    "sequence_start",
    "sequence_end",
    "priority",
    "timeout",
    "binary_data_output",
)


def is_input(entry: Any) -> bool:
    """Say whether an item of 'inputs' describes a tensor."""
    return isinstance(entry, dict) and len(entry.keys() & {"name", "shape", "datatype", "data"}) > 1


def read_steps(stream: JsonStream, limit: int | None) -> Iterator[RecordedStep]:
    """Yield the requests of the first `limit` examples. A whole sequence is one example."""
    examples = 0
    # The number of the example that each sequence id stands for, until that sequence ends.
    open_sequences: dict[int | str, int] = {}
    for where, body in _bodies(stream):
        with naming(where):
            tensors = _tensors(body, where)
            sequence, starts, ends = _place_in_sequence(body)
            parameters = _own_parameters(body)
        # A recording of live traffic begins in the middle of some sequences. Both sides then get
        # the part that was recorded, as a sequence of its own.
        number = examples if starts else open_sequences.get(sequence, examples)
        examples = max(examples, number + 1)
        open_sequences.pop(sequence, None)
        if limit is None or number < limit:
            open_sequences |= {sequence: number} if sequence and not ends else {}
            yield RecordedStep(number, where, tensors, bool(sequence), parameters=parameters)
        if limit and examples >= limit and not open_sequences:
            return


def _bodies(stream: JsonStream) -> Iterator[tuple[str, Any]]:
    while opening := stream.peek():
        if opening == "[":
            for index in stream.items():
                yield f"{stream.path}:{stream.line}: item {index + 1}", stream.value()
        else:
            yield f"{stream.path}:{stream.line}", stream.value()


def _place_in_sequence(body: dict[str, Any]) -> tuple[int | str, bool, bool]:
    """Return a request's sequence id, or 0, and whether it starts and ends that sequence."""
    parameters = body.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise ValueError("'parameters' must be an object")
    sequence = parameters.get("sequence_id") or 0
    if not isinstance(sequence, int | str):
        raise ValueError("'sequence_id' must be a whole number or a string")
    return sequence, bool(parameters.get("sequence_start")), bool(parameters.get("sequence_end"))


def _own_parameters(body: dict[str, Any]) -> dict[str, Any]:
    given = body.get("parameters") or {}
    own = {name: value for name, value in given.items() if name not in _SERVERS_PARAMETERS}
    for name, value in own.items():
        is_too_large = isinstance(value, int) and abs(value) >= 2**63
        if is_too_large or not isinstance(value, str | int | float):
            raise ValueError(f"the parameter '{name}' must be a string, a number, true or false")
    return own


def _tensors(body: Any, where: str) -> Tensors:
    inputs = body.get(INPUTS) if isinstance(body, dict) else None
    if not (inputs and isinstance(inputs, list) and all(isinstance(each, dict) for each in inputs)):
        raise ValueError("expected a request body with a list of 'inputs'")
    tensors = {}
    for each in inputs:
        if missing := [key for key in ("name", "shape", "data") if key not in each]:
            is_binary = "binary_data_size" in str(each.get("parameters"))
            cause = (
                ", since it was sent as binary data, which JSON does not hold" if is_binary else ""
            )
            raise ValueError(f"an input has no '{missing[0]}'{cause}")
        name = str(each["name"])
        if name in tensors:
            raise ValueError(f"the input '{name}' is there twice")
        shape = checked_shape(name, each["shape"])
        tensors[name] = RecordedTensor(flat_values(name, each["data"]), shape, "request", where)
    return tensors
