"""Read NumPy's .npz files."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tritonproof.data.records import ReadOptions, Record
from tritonproof.errors import InputError, first_line
from tritonproof.tensors import Arrays

MAX_BYTES = 1 << 30
_ADVICE = "Save it with numpy.savez()."


def read_arrays(path: Path, advice: str = _ADVICE) -> Arrays:
    """Return the arrays in an .npz file, by name. `advice` ends the message of an error."""
    with reading_arrays(path, advice):
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise InputError(f"{path} unpacks to over {MAX_BYTES >> 20} MiB, the limit.")
        with np.load(path, allow_pickle=False) as entries:
            return dict(entries)


def array_names(path: Path) -> list[str]:
    """Return the names in an .npz file, without reading its arrays."""
    with reading_arrays(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


@contextmanager
def reading_arrays(path: Path, advice: str = _ADVICE) -> Iterator[None]:
    """Turn whatever goes wrong in reading an .npz file into an InputError."""
    try:
        yield
    except (OSError, zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read {path}: {reason}. {advice}") from error


def read_array_rows(path: Path, _options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each row of the arrays in an .npz file."""
    arrays = read_arrays(path)
    counts = {np.shape(array)[:1] for array in arrays.values()}
    if len(counts) != 1 or () in counts:
        raise InputError(f"The arrays in {path} need one number of rows, on their first axis.")
    for row in range(min(counts)[0]):
        yield Record.of({name: a[row] for name, a in arrays.items()}, f"{path}: row {row + 1}")
