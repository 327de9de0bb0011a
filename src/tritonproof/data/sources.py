"""From `--data` to records: a file, a folder or a `datasets` id."""

from collections.abc import Callable, Iterator
from pathlib import Path

from tritonproof.data.json_files import read_json
from tritonproof.data.records import Record
from tritonproof.errors import InputError, first_line
from tritonproof.spec import DataSpec
from tritonproof.spec.loading import looks_like_path

DEFAULT_SPLIT = "validation"

READERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".txt": read_json,
    "": read_json,
}


def read_records(source: str, data: DataSpec) -> Iterator[Record]:
    path = Path(source)
    if path.is_dir() or not looks_like_path(source):
        return _read_dataset(source, data)
    if not path.exists():
        raise InputError(f"The data file {path} does not exist. Check the path.")
    if data.config or data.split:
        raise InputError(f"{path} is a file, so it has no config or split. Leave them out.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in READERS:
        raise InputError(f"Cannot read '{suffix}' files such as {path}. Use JSON or JSON Lines.")
    return READERS[suffix](path)


def _read_dataset(source: str, data: DataSpec) -> Iterator[Record]:
    import datasets

    datasets.disable_progress_bars()
    split = data.split or DEFAULT_SPLIT
    try:
        rows = datasets.load_dataset(source, data.config, split=split)
    except Exception as error:  # `datasets` lets the errors of every file format through.
        raise InputError(
            f"Cannot load split '{split}' of the data set '{source}': {first_line(error)}. "
            "Check the id, --data-config and --data-split, or give a file."
        ) from error
    for index, row in enumerate(rows):
        yield Record.of(row, f"{source} ({split}) row {index + 1}")
