"""Parquet files."""

from collections.abc import Iterator
from pathlib import Path

from tritonproof.data import json_files
from tritonproof.data.records import Reading, Record
from tritonproof.errors import InputError, first_line


def read_parquet(path: Path, _reading: Reading) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    number, size = 0, 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(batch_size=64):
                # Counted as decoded, since dictionaries can make a tiny file enormous.
                size += batch.nbytes
                if size > json_files.MAX_BYTES:
                    raise InputError(
                        f"{path} holds more than {json_files.MAX_BYTES >> 20} MiB, which is the "
                        "limit. Use a smaller file."
                    )
                for row in batch.to_pylist():
                    number += 1
                    yield Record.of(row, f"{path}: row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"Cannot read {path} as Parquet: {first_line(error)}. Save it again."
        ) from error
