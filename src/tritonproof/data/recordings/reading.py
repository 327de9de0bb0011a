"""Tell a recording from other data, and read it into a store."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from tritonproof.data.recordings import kserve, npz, perf_analyzer
from tritonproof.data.recordings.json_stream import JsonStream
from tritonproof.data.recordings.store import RecordedStep, Recording, StepStore
from tritonproof.errors import InputError, did_you_mean
from tritonproof.spec import DataSpec
from tritonproof.tensors import Array
from tritonproof.text_files import open_text

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".txt", ".log", "")
_LISTS = (perf_analyzer.REQUESTS, perf_analyzer.RESPONSES, kserve.INPUTS)


def read_recording(data: DataSpec, limit: int | None = None) -> Recording | None:
    """Return the requests in the data's file, or None if it is not a recording."""
    path = Path(data.source or "")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not path.is_file() or suffix not in (*_JSON_SUFFIXES, ".npz"):
        return None
    if suffix == ".npz":
        return _stored(islice(npz.read_steps(path), limit), data)
    with open_text(path, data.encoding, warn=False) as file:
        key = _list_of_tensors(JsonStream(file, path))
    if key is None:
        return None
    with open_text(path, data.encoding) as file:
        stream = JsonStream(file, path)
        if key == kserve.INPUTS:
            return _stored(kserve.read_steps(stream, limit), data)
        return _stored(perf_analyzer.read_steps(stream, data.shapes, limit), data)


def recording_of(arrays: Mapping[str, Array], label: str) -> Recording:
    """Return the rows of some arrays as a recording. `label` says where they came from."""
    columns = {name: iter(array) for name, array in arrays.items()}
    return _stored(npz.row_steps(columns, label), DataSpec())


def _stored(steps: Iterator[RecordedStep], data: DataSpec) -> Recording:
    store = StepStore(steps)
    for name in sorted(data.shapes.keys() - store.names):
        hint = did_you_mean(name, store.names)
        raise InputError(f"--shape: {data.source} has no tensor '{name}'. {hint}")
    return Recording(store, range(store.count))


def _list_of_tensors(stream: JsonStream) -> str | None:
    """Return the key under which the file's first object lists tensors, if it does."""
    key = None
    try:
        in_list = stream.peek() == "[" and next(stream.items(), None) == 0
        for key in stream.keys():  # noqa: SIM118
            if key == "images":
                # This is COCO's file, whose annotations may be too large to look past.
                return None
            if key not in _LISTS or stream.peek() != "[":
                stream.value()
                continue
            is_ours = kserve.is_input if key == kserve.INPUTS else perf_analyzer.is_entry
            for _ in stream.items():
                fits = is_ours(stream.value()) and (key == kserve.INPUTS or not in_list)
                return key if fits else None
    except InputError:
        # Any other file is left to its own reader, and plain text may well start with a bracket.
        if key in _LISTS:
            raise
    return None
