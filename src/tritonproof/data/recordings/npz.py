"""Read the rows of some arrays as requests, from an .npz file or from memory."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from tritonproof.data.arrays import reading_arrays
from tritonproof.data.recordings.requests import RecordedTensor
from tritonproof.data.recordings.store import RecordedStep
from tritonproof.errors import InputError
from tritonproof.tensors import Array

MAX_ROW_BYTES = 256 << 20


def read_steps(path: Path) -> Iterator[RecordedStep]:
    """Yield a request for each row of the file's arrays, reading each when it is asked for."""
    with reading_arrays(path), zipfile.ZipFile(path) as archive, ExitStack() as files:
        columns = {}
        for entry in archive.namelist():
            name = entry.removesuffix(".npy")
            columns[name] = _rows(files.enter_context(archive.open(entry)), f"{path}: '{name}'")
        yield from row_steps(columns, str(path))


def row_steps(columns: Mapping[str, Iterator[Array]], label: str) -> Iterator[RecordedStep]:
    """Yield a request for each row of the columns. `label` says where they came from."""
    number = 0
    while rows := {n: row for n, each in columns.items() if (row := next(each, None)) is not None}:
        if short := sorted(columns.keys() - rows.keys()):
            raise InputError(
                f"{label}: '{short[0]}' has no row {number + 1}, and '{min(rows)}' has. "
                "Give the arrays one number of rows, on their first axis."
            )
        tensors = {n: RecordedTensor(np.asarray(a), np.shape(a), "row") for n, a in rows.items()}
        yield RecordedStep(number, f"{label}: row {number + 1}", tensors)
        number += 1


def _rows(file: IO[bytes], label: str) -> Iterator[Array]:
    formats = np.lib.format
    is_first_format = formats.read_magic(file) == (1, 0)
    read = formats.read_array_header_1_0 if is_first_format else formats.read_array_header_2_0
    shape, by_column, dtype = read(file)
    if dtype.hasobject:
        raise InputError(
            f"{label} holds Python objects, and loading those could run code. "
            "Save numbers, or strings as numpy.array(texts, dtype=str)."
        )
    size = dtype.itemsize * math.prod(shape[1:])
    if not (shape and size):
        raise InputError(f"{label} has the shape {list(shape)}. Give it a row for each request.")
    # An array in Fortran's order has no row in one piece.
    if size * (shape[0] if by_column else 1) > MAX_ROW_BYTES:
        fix = "Save it with numpy.ascontiguousarray()" if by_column else "Use smaller rows"
        raise InputError(f"{label} needs over {MAX_ROW_BYTES >> 20} MiB at once, the limit. {fix}.")
    if by_column:
        yield from np.frombuffer(file.read(size * shape[0]), dtype).reshape(shape, order="F")
        return
    for _ in range(shape[0]):
        yield np.frombuffer(file.read(size), dtype).reshape(shape[1:])
