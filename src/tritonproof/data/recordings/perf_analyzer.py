"""Read the JSON that perf_analyzer takes with `--input-data`."""

import base64
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tritonproof.data.openai_payloads import has_payload
from tritonproof.data.recordings.json_stream import JsonStream
from tritonproof.data.recordings.json_tensors import checked_shape, flat_values, naming
from tritonproof.data.recordings.requests import RecordedTensor, Tensors
from tritonproof.data.recordings.store import RecordedStep
from tritonproof.errors import InputError

REQUESTS = "data"
RESPONSES = "validation_data"
_TENSOR_KEYS = {"b64", "content", "shape"}
# For gRPC services of other kinds, these keys name a program that makes the requests.
_COMMAND_KEYS = ("ipc_stream", "message_generator")


def is_entry(entry: Any) -> bool:
    """Say whether an item of 'data' holds tensors, unlike one of SQuAD's, which holds texts."""
    step = entry[0] if isinstance(entry, list) and entry else entry
    if not isinstance(step, dict) or has_payload(step):
        return False
    if any(isinstance(value, str) for value in step.values()):
        return any(key in step for key in _COMMAND_KEYS)
    return any(map(_is_tensor, step.values()))


def _is_tensor(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value.keys() & _TENSOR_KEYS)
    return isinstance(value, list) and not (value and isinstance(value[0], dict))


def read_steps(
    stream: JsonStream, shapes: Mapping[str, tuple[int, ...]], limit: int | None
) -> Iterator[RecordedStep]:
    """Yield the requests and responses of the first `limit` entries, in the file's order."""
    counts: dict[str, int] = {}
    for key in stream.keys():  # noqa: SIM118
        if key not in (REQUESTS, RESPONSES):
            stream.value()
            continue
        if key in counts:
            raise InputError(f"{stream.path}:{stream.line}: '{key}' is there twice. Keep one.")
        counts[key] = 0
        reader = _StepReader(shapes)
        for number in stream.items():
            counts[key] += 1
            where = f"{stream.path}:{stream.line}: {key}[{number}]"
            entry = stream.value()
            if limit is None or number < limit:
                for tensors in reader.steps(entry, where):
                    is_sequence = isinstance(entry, list)
                    yield RecordedStep(number, where, tensors, is_sequence, key == RESPONSES)
    if stream.peek():
        raise InputError(
            f"{stream.path}:{stream.line}: more follows the end of the JSON. "
            f"Put all the entries in one '{REQUESTS}' list."
        )
    requests = counts.get(REQUESTS, 0)
    if counts.get(RESPONSES, 0) not in (0, requests):
        raise InputError(
            f"{stream.path}: '{REQUESTS}' has {requests:,} entries and '{RESPONSES}' has "
            f"{counts[RESPONSES]:,}. They must match one for one."
        )


class _StepReader:
    """Reads the entries of one list, and fills in the shapes that they leave unsaid."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._defaults = shapes
        # The last shape that was given for each name and size.
        self._earlier: dict[tuple[str, int], tuple[int, ...]] = {}

    def steps(self, entry: Any, where: str) -> Iterator[Tensors]:
        """Yield the tensors of an entry, which is one request or the list of a sequence's."""
        if entry == []:
            raise InputError(f"{where}: the sequence has no steps. Remove it.")
        if not isinstance(entry, list):
            yield self._tensors(entry, where)
            return
        for index, step in enumerate(entry):
            yield self._tensors(step, f"{where}[{index}]")

    def _tensors(self, step: Any, where: str) -> Tensors:
        with naming(where):
            if not isinstance(step, dict) or not step:
                raise ValueError("expected an object with a key for each tensor")
            for key in (key for key in _COMMAND_KEYS if isinstance(step.get(key), str)):
                raise ValueError(f"'{key}' is a command, for a service that is not Triton")
            return {name: self._shaped(name, _tensor(name, v, where)) for name, v in step.items()}

    def _shaped(self, name: str, tensor: RecordedTensor) -> RecordedTensor:
        key = (name, len(tensor.content))
        if tensor.shape is not None:
            self._earlier[key] = tensor.shape
            return tensor
        shape = self._defaults.get(name, self._earlier.get(key))
        return tensor if shape is None else replace(tensor, shape=shape)


def _tensor(name: str, value: Any, where: str) -> RecordedTensor:
    shape = None
    if isinstance(value, dict):
        if unknown := sorted(value.keys() - _TENSOR_KEYS):
            raise ValueError(f"'{name}' has '{unknown[0]}', and takes content, shape or b64")
        shape = checked_shape(name, value["shape"]) if "shape" in value else None
        value = value.get("content", value)
    if not (isinstance(value, dict) and isinstance(value.get("b64"), str)):
        return RecordedTensor(flat_values(name, value), shape, where=where)
    try:
        content = base64.b64decode("".join(value["b64"].split()), validate=True)
    except ValueError as error:
        raise ValueError(f"'{name}' is not valid base64: {error}") from error
    return RecordedTensor(content, shape, where=where)
