"""Read Parquet files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tritonproof.data import json_files
from tritonproof.data.hub import class_names_in
from tritonproof.data.records import ReadOptions, Record
from tritonproof.errors import InputError, first_line
from tritonproof.progress import log


def read_parquet(path: Path, _options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each row, with the class names that the file gives its labels."""
    import pyarrow
    import pyarrow.parquet

    number = 0
    size = 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            class_names = _class_names(path, file.schema_arrow)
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
                    record = Record.of(row, f"{path}: row {number}")
                    yield replace(record, class_names=class_names)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"Cannot read {path} as Parquet: {first_line(error)}. Save it again."
        ) from error


def _class_names(path: Path, schema: Any) -> dict[str, list[str]]:
    """Return the class names that `datasets` keeps in the schema of a file that it wrote."""
    if b"huggingface" not in (schema.metadata or {}):
        return {}
    from datasets import Features

    try:
        return class_names_in(Features.from_arrow_schema(schema))
    except (ValueError, TypeError, KeyError) as error:
        log.warning(
            "Cannot read the class names in %s, so its labels count as the model's numbers: %s",
            path,
            first_line(error),
        )
        return {}
