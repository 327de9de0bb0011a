"""Tell a recording from other data, and read it into a spool."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import IO

import numpy as np

from tritonproof.data.arrays import reading_arrays
from tritonproof.data.recordings.json_formats import read_json_recording
from tritonproof.data.recordings.requests import RecordedTensor
from tritonproof.data.recordings.spool import RecordedStep, Recording, Spool
from tritonproof.errors import InputError
from tritonproof.spec import DataSpec
from tritonproof.tensors import Array

_TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".txt", ".log", "")
MAX_ROW_BYTES = 1 << 30


def read_recording(data: DataSpec, limit: int | None = None) -> Recording | None:
    """Return the requests in the data's file, or None if it is not a recording."""
    path = Path(data.source or "")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not path.is_file() or suffix not in (*_TEXT_SUFFIXES, ".npz"):
        return None
    steps = _npz_steps(path) if suffix == ".npz" else read_json_recording(path, data)
    if steps is None:
        return None
    if limit and suffix == ".npz":
        steps = takewhile(lambda step: step.example < limit, steps)
    elif limit:
        # Later lines may still belong to the first sequences.
        steps = (step for step in steps if step.example < limit)
    return _spooled(steps)


def recording_of(arrays: Mapping[str, Array], label: str) -> Recording:
    """Return the rows of some arrays as a recording. `label` says where they came from."""
    return _spooled(_row_steps({name: iter(array) for name, array in arrays.items()}, label))


def _spooled(steps: Iterator[RecordedStep]) -> Recording:
    spool = Spool(steps)
    return Recording(spool, range(spool.count))


def _npz_steps(path: Path) -> Iterator[RecordedStep]:
    with reading_arrays(path), zipfile.ZipFile(path) as archive, ExitStack() as files:
        columns = {
            name.removesuffix(".npy"): _rows(files.enter_context(archive.open(name)))
            for name in archive.namelist()
        }
        yield from _row_steps(columns, str(path))


def _row_steps(columns: Mapping[str, Iterator[Array]], label: str) -> Iterator[RecordedStep]:
    number = 0
    while rows := {n: row for n, each in columns.items() if (row := next(each, None)) is not None}:
        if len(rows) < len(columns):
            raise InputError(f"The arrays in {label} need one number of rows, on their first axis.")
        arrays = {name: np.asarray(row) for name, row in rows.items()}
        tensors = {name: RecordedTensor(a, a.shape, "row") for name, a in arrays.items()}
        yield RecordedStep(number, f"{label}: row {number + 1}", tensors)
        number += 1


def _rows(file: IO[bytes]) -> Iterator[Array]:
    """Yield the rows of one .npy file, reading each when it is asked for."""
    formats = np.lib.format
    is_first_format = formats.read_magic(file) == (1, 0)
    read = formats.read_array_header_1_0 if is_first_format else formats.read_array_header_2_0
    shape, by_column, dtype = read(file)
    if dtype.hasobject or not shape:
        raise ValueError("an array holds Python objects, or has no rows")
    size = dtype.itemsize * int(np.prod(shape[1:]))
    if size * (shape[0] if by_column else 1) > MAX_ROW_BYTES:
        raise ValueError(f"it must be read in pieces of over {MAX_ROW_BYTES >> 20} MiB, the limit")
    if by_column:
        yield from np.frombuffer(file.read(size * shape[0]), dtype).reshape(shape, order="F")
        return
    for _ in range(shape[0]):
        yield np.frombuffer(file.read(size), dtype).reshape(shape[1:])
