"""A deployment that takes pictures or sounds, as files or decoded, and prepares them itself."""

from abc import abstractmethod
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, Port
from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.spec import Limits
from tritonproof.tasks.codec import Codec, EncodedRow, Prediction, stacked
from tritonproof.tasks.detection.boxes import CLASS
from tritonproof.tensors import Array, Arrays, Capacity, TensorInfo, bytes_of, stacked_padded

_FILE_BYTES = "bytes"
# A preparation with this ending sends each file in that code.
IN_BASE64 = " in base64"

# From a picture or a sound, and the model's outputs for it, to the deployment's. No batch axis.
Finish = Callable[[Any, Arrays], Arrays]


def file_port(name: str, info: TensorInfo) -> Port:
    """Return the port of an input that takes a file in each row, as BYTES or as UINT8."""
    if info.datatype == "BYTES":
        return Port(name, "text", axes=(BATCH,), served=info.name)
    return Port(name, "integer", 255, axes=(BATCH, _FILE_BYTES), served=info.name)


def with_base64(ways: Mapping[str, str], port: Port) -> dict[str, str]:
    """Add to each way of preparing a file the same way for a file in base64, if BYTES carry it."""
    coded = {
        name + IN_BASE64: ", and ".join(filter(None, ["takes files in base64", phrase]))
        for name, phrase in ways.items()
    }
    return {**ways, **coded} if port.kind == "text" else dict(ways)


@dataclass
class MediaCodec(Codec):
    """Sends each example's file as it is, or decoded. An item is a picture or a sound."""

    port: Port
    capacity: Capacity
    limits: Limits
    # Whether the user lets the deployment decode and resample in a way of its own.
    resampling_is_free: bool
    predict_one: Callable[[Arrays], Prediction]
    finish: Finish
    in_base64: bool

    def __post_init__(self) -> None:
        # Files of unlike length cannot share an array of bytes.
        if _FILE_BYTES in self.port.axes:
            self.capacity = self.capacity.within(1)

    @property
    def takes_files(self) -> bool:
        return self.port.kind == "text" or _FILE_BYTES in self.port.axes

    def request(self, items: Sequence[Any]) -> Arrays:
        """Return the request that carries these items, or these files' bytes."""
        return self.capacity.fill(stacked([self._row(item) for item in items]))

    def predict(
        self, example: Any, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> Prediction:
        return self.predict_one(outputs[0])

    def adapt(self, runner: Runner) -> Runner:
        def run(inputs: Arrays) -> Arrays:
            items, rows = self._prepared(inputs)
            finished = list(map(self.finish, items, _outputs_by_row(runner, rows)))
            return {
                n: stacked_padded(
                    [np.asarray(row[n]) for row in finished], "" if n == CLASS else "null"
                )
                for n in finished[0]
            }

        return FunctionRunner(run)

    @abstractmethod
    def _prepared(self, inputs: Arrays) -> tuple[list[Any], list[Arrays]]:
        """Return a request's items, and the model's inputs for each. Raises RequestFailed."""

    @abstractmethod
    def _as_file(self, item: Any) -> bytes: ...

    @abstractmethod
    def _as_array(self, item: Any) -> Array: ...

    def _row(self, item: Any) -> Arrays:
        if not self.takes_files:
            return {self.port.name: self._as_array(item)}
        content = item if isinstance(item, bytes) else self._as_file(item)
        if self.port.kind == "text":
            return {
                self.port.name: np.array(b64encode(content) if self.in_base64 else content, object)
            }
        return {self.port.name: np.frombuffer(content, np.uint8)}

    def _files_in(self, inputs: Arrays) -> list[bytes]:
        if self.port.kind == "text":
            files = bytes_of(inputs[self.port.name])
            return list(map(b64decode, files)) if self.in_base64 else files
        return [row.astype(np.uint8).tobytes() for row in inputs[self.port.name]]


def _outputs_by_row(runner: Runner, rows: Sequence[Arrays]) -> list[Arrays]:
    """Rows of unlike shape run alone, since padding would change their outputs."""
    is_alike = len({tuple(array.shape for array in row.values()) for row in rows}) == 1
    groups = [rows] if is_alike else [[row] for row in rows]
    by_row = []
    for group in groups:
        outputs = runner.run(stacked(group))
        by_row += [{name: array[n] for name, array in outputs.items()} for n in range(len(group))]
    return by_row
