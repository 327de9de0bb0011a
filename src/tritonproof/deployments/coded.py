"""A deployment as a user's codec presents it: with the inputs and outputs of a raw export."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tritonproof.core.deployment import TensorConnection
from tritonproof.core.ensemble import Ensemble, Trace
from tritonproof.core.results import Unaccounted
from tritonproof.deployments.user_codec import UserCodec, parameters_of
from tritonproof.errors import RequestFailed, first_line
from tritonproof.tensors import (
    DYNAMIC,
    Array,
    Arrays,
    Signature,
    TensorInfo,
    batch_kind,
    bytes_of,
    datatype_of,
    is_text,
    numpy_type,
    row_count,
    stacked_padded,
    strings,
    take_rows,
)

_TEXTS = ("text", "text_pair", "question", "context")
RAW_INPUTS = (*_TEXTS, "image", "audio")
# These are lists of items in a raw export, even when they are empty.
_IN_JSON = ("entities", "detections")


class CodedConnection(TensorConnection):
    """Encodes each row by itself. Rows whose arrays fit together share a request."""

    def __init__(
        self, codec: UserCodec, inner: TensorConnection, raw_inputs: Sequence[str]
    ) -> None:
        self._codec = codec
        self._inner = inner
        self.name = inner.name
        self.version = inner.version
        self.description = inner.description
        self.settings = inner.settings
        self.config = replace(inner.config, has_label_file=False, finished_tensors=frozenset())
        self._own = inner.signature
        self.own_outputs = [info.name for info in inner.signature.outputs]
        self._sent: set[str] = set()
        self._unread = set(self.own_outputs) if codec.decode else set()
        self._decoded: dict[str, TensorInfo] = {}
        self._inputs = self._raw_inputs(raw_inputs) if codec.encode else self._inputs_of_one_row()

    @property
    def signature(self) -> Signature:  # type: ignore[override]
        """Its outputs are known once it has answered."""
        rows = self._own.max_batch_size or 1
        return Signature(self._inputs, tuple(self._decoded.values()), rows)

    @property
    def unaccounted(self) -> list[Unaccounted]:  # type: ignore[override]
        unread = [name for name in self.own_outputs if name in self._unread]
        unsent = [
            i.name for i in self._own.inputs if self._codec.encode and i.name not in self._sent
        ]
        return [
            *(Unaccounted(name, "an output that the codec does not decode") for name in unread),
            *(Unaccounted(name, "an optional input that the codec never gives") for name in unsent),
        ]

    @property
    def wire_signature(self) -> Signature:
        return self._own

    def run(self, inputs: Arrays) -> Arrays:
        responses = []
        for request, rows in self.encoded(inputs):
            outputs = self._inner.run(request)
            if self.on_response:
                self.on_response(outputs)
            responses.append((outputs, rows))
        return self.decoded(responses)

    def ensemble(self) -> Ensemble | None:
        steps = self._inner.ensemble()
        return _CodedEnsemble(steps, self) if steps else None

    def merged_requests(self) -> int | None:
        return self._inner.merged_requests()

    def require_unchanged(self) -> None:
        self._inner.require_unchanged()

    def encoded(self, inputs: Arrays) -> list[tuple[Arrays, int]]:
        """Return the deployment's requests for some rows, each with the number that it holds."""
        count = row_count(inputs)
        is_batched = bool(self._own.max_batch_size)
        if self._codec.encode is None:
            return [(inputs if is_batched else self._without_rows(inputs), count)]
        requests = [self._request(self._codec.encode, take_rows(inputs, [n])) for n in range(count)]
        is_alike = len(set(map(batch_kind, requests))) == 1
        if is_batched and is_alike and row_count(requests[0]) == 1:
            merged = {name: _joined([each[name] for each in requests]) for name in requests[0]}
            return [(merged, count)]
        return [(each, 1) for each in requests]

    def decoded(self, responses: Sequence[tuple[Arrays, int]]) -> Arrays:
        """Return the outputs for all the rows of those responses."""
        rows: list[Arrays] = []
        for outputs, count in responses:
            for name in (
                name for name, a in outputs.items() if count > 1 and a.shape[:1] != (count,)
            ):
                raise RequestFailed(
                    f"'{name}' has the shape {list(outputs[name].shape)} for {count} rows"
                )
            parts = [take_rows(outputs, [n]) for n in range(count)] if count > 1 else [outputs]
            rows += map(self._row, parts)
        if any(row.keys() != rows[0].keys() for row in rows):
            raise self._codec.mistake("decode gives other names for one answer than for another")
        given = {name: stacked_padded([row[name] for row in rows]) for name in rows[0]}
        for name, array in given.items():
            shape = (DYNAMIC, *(1 if array.shape[1:] == (1,) else DYNAMIC for _ in array.shape[1:]))
            self._decoded.setdefault(name, TensorInfo(name, datatype_of(array), shape))
        return given

    def _raw_inputs(self, known: Sequence[str]) -> tuple[TensorInfo, ...]:
        assert self._codec.encode
        parameters = parameters_of(self._codec.encode)
        if parameters is None:
            # A second text is asked for by its name.
            parameters = {name: False for name in known if name != "text_pair"}
        for name in (name for name, has_default in parameters.items() if not has_default):
            if name not in known:
                raise self._codec.mistake(
                    f"encode takes '{name}', and an example has {', '.join(known)}"
                )
        named = (name for name in known if name in parameters)
        return tuple(TensorInfo(name, "BYTES", (DYNAMIC, 1), parameters[name]) for name in named)

    def _inputs_of_one_row(self) -> tuple[TensorInfo, ...]:
        if self._own.max_batch_size:
            return self._own.inputs
        # A first axis that is free or 1 is taken for the batch.
        return tuple(
            replace(info, shape=(DYNAMIC, *self._row_shape(info))) for info in self._own.inputs
        )

    def _row_shape(self, info: TensorInfo) -> tuple[int, ...]:
        has_rows = len(info.shape) > 1 and info.shape[0] in (1, DYNAMIC)
        return info.shape[1:] if has_rows else info.shape

    def _without_rows(self, inputs: Arrays) -> Arrays:
        ranks = {info.name: len(info.shape) for info in self._own.inputs}
        return {name: a[0, ...] if a.ndim > ranks[name] else a for name, a in inputs.items()}

    def _request(self, encode: Callable[..., Any], row: Arrays) -> Arrays:
        files = {name: bytes_of(array)[0] for name, array in row.items()}
        example = {name: each.decode() if name in _TEXTS else each for name, each in files.items()}
        if not example.get("text_pair", True) and self._inputs[-1].optional:
            del example["text_pair"]
        given = self._codec.call(encode, example)
        declared = {info.name: info for info in self._own.inputs}
        for name in given.keys() - declared.keys():
            raise self._codec.mistake(
                f"encode gives '{name}', and the deployment takes {', '.join(declared)}"
            )
        for name in (
            name for name in declared if name not in given and not declared[name].optional
        ):
            raise self._codec.mistake(f"encode gives no '{name}'")
        self._sent |= given.keys()
        return {name: self._input(value, declared[name]) for name, value in given.items()}

    def _input(self, value: Any, info: TensorInfo) -> Array:
        try:
            array = _as_array(value)
            array = array if is_text(array) else array.astype(numpy_type(info.datatype))
            array = array.reshape((1,) * (len(info.shape) - array.ndim) + array.shape)
            if not info.admits(array.shape) or is_text(array) != (info.datatype == "BYTES"):
                raise ValueError(f"it is {datatype_of(array)} {list(array.shape)}")
        except (ValueError, TypeError) as error:
            declared = f"{info.datatype} {list(info.shape)}"
            problem = f"what encode gives for '{info.name}' is no {declared}: {first_line(error)}"
            raise self._codec.mistake(problem) from error
        return array

    def _row(self, outputs: Arrays) -> Arrays:
        """Return one example's outputs, with no batch axis."""
        # A client gets strings as bytes.
        given: dict[str, Any] = {
            name: np.array(bytes_of(a), object).reshape(a.shape) if is_text(a) else a
            for name, a in outputs.items()
        }
        if self._codec.decode:
            if self._unread:
                self._unread -= self._codec.outputs_read(given, self._unread & given.keys())
            given = self._codec.call(self._codec.decode, given)
        row = {}
        for name, value in given.items():
            try:
                array = _as_array(_as_json(value) if _is_structured(name, value) else value)
            except (ValueError, TypeError) as error:
                raise self._codec.mistake(
                    f"decode gives no array as '{name}': {first_line(error)}"
                ) from error
            row[name] = (
                array[0, ...] if array.ndim > 1 and len(array) == 1 else np.atleast_1d(array)
            )
        return row


class _CodedEnsemble(Ensemble):
    """The deployment's steps, with the codec before the first and after the last."""

    def __init__(self, inner: Ensemble, connection: CodedConnection) -> None:
        self._inner = inner
        self._connection = connection
        self.steps = inner.steps
        outputs = connection.signature.outputs
        self.makers = {info.name: inner.steps[-1] for info in outputs} | inner.makers

    def trace(self, inputs: Arrays, until: Collection[str] = ()) -> Trace:
        requests = self._connection.encoded(inputs)
        traces = [self._inner.trace(request, until) for request, _ in requests]
        failed = next((each for each in traces if each.error), None)
        if failed or until:
            return failed or traces[0]
        names = self._connection.own_outputs
        responses = [
            ({name: trace.tensors[name] for name in names if name in trace.tensors}, rows)
            for trace, (_, rows) in zip(traces, requests, strict=True)
        ]
        try:
            return Trace(traces[0].tensors | self._connection.decoded(responses))
        except RequestFailed as error:
            return Trace(traces[0].tensors, self.steps[-1], error)


def _is_structured(name: str, value: Any) -> bool:
    if isinstance(value, list):
        return name in _IN_JSON or any(isinstance(each, dict) for each in value)
    return isinstance(value, dict)


def _as_json(value: Any) -> str:
    return json.dumps(
        value, default=lambda each: each.decode() if isinstance(each, bytes) else each.tolist()
    )


def _as_array(value: Any) -> Array:
    # NumPy would drop the zeros at the end of a file.
    items = np.array(value, object)
    if items.size and all(isinstance(each, str | bytes) for each in items.flat):
        return strings(items.ravel().tolist(), items.shape)
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{value!r:.40} holds neither numbers nor strings")
    return array


def _joined(arrays: Sequence[Array]) -> Array:
    if not is_text(arrays[0]):
        return np.concatenate(arrays)
    return strings([item for each in arrays for item in bytes_of(each)], (-1, *arrays[0].shape[1:]))
