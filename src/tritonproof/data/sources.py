"""From `--data` to records: a file, a folder or a `datasets` id."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tritonproof.data import folders
from tritonproof.data.arrays import read_array_rows
from tritonproof.data.json_files import read_json
from tritonproof.data.parquet import read_parquet
from tritonproof.data.records import Reading, Record, plain_name
from tritonproof.data.tables import read_plain, read_table
from tritonproof.errors import InputError, did_you_mean, first_line
from tritonproof.spec import DataSpec
from tritonproof.spec.loading import looks_like_path

DEFAULT_SPLIT = "validation"

READERS: dict[str, Callable[[Path, Reading], Iterator[Record]]] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
    ".npz": read_array_rows,
    ".txt": read_plain,
    "": read_plain,
}


def read_records(source: str, data: DataSpec, columns: Collection[str]) -> Iterator[Record]:
    """`columns` are the fields that the task reads, aliases included."""
    renamed = {plain_name(ours): plain_name(theirs) for ours, theirs in data.columns.items()}
    if unknown := sorted(set(renamed) - set(columns)):
        hint = did_you_mean(unknown[0], columns)
        raise InputError(f"--column: the task reads no '{unknown[0]}'. {hint}")
    records = _read(source, data, Reading(frozenset([*columns, *renamed.values()]), data.encoding))
    return _with_columns(records, renamed, source) if renamed else iter(records)


def _read(source: str, data: DataSpec, reading: Reading) -> Iterable[Record]:
    path = Path(source)
    if path.is_dir() and any(path.glob("*.source")):
        return folders.read_line_pairs(path, data.split, reading)
    if path.is_dir() and "image" in reading.columns:
        return folders.read_images(path / (data.split or ""))
    if path.is_dir() or not looks_like_path(source):
        return _read_dataset(source, data)
    if not path.exists():
        raise InputError(f"The data file {path} does not exist. Check the path.")
    if data.config or data.split:
        raise InputError(f"{path} is a file, so it has no config or split. Leave them out.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in READERS:
        raise InputError(
            f"Cannot read '{suffix}' files such as {path}. "
            "Use JSON, JSON Lines, CSV, TSV, Parquet or plain text."
        )
    return READERS[suffix](path, reading)


def _with_columns(
    records: Iterable[Record], renamed: dict[str, str], source: str
) -> Iterator[Record]:
    seen: set[str] = set()
    for record in records:
        seen |= record.fields.keys()
        kept = {n: v for n, v in record.fields.items() if n not in {*renamed, *renamed.values()}}
        moved = {ours: record.fields[n] for ours, n in renamed.items() if n in record.fields}
        names = {
            ours: record.class_names[n] for ours, n in renamed.items() if n in record.class_names
        }
        yield replace(record, fields=kept | moved, class_names={**record.class_names, **names})
    if seen and (absent := sorted(set(renamed.values()) - seen)):
        raise InputError(f"{source} has no column '{absent[0]}'. {did_you_mean(absent[0], seen)}")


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
    class_names = {}
    for name, feature in rows.features.items():
        if isinstance(feature, datasets.Image):
            rows = rows.cast_column(name, datasets.Image(decode=False))
        if names := getattr(getattr(feature, "feature", feature), "names", None):
            class_names[plain_name(name)] = names
    for index, row in enumerate(rows):
        record = Record.of(row, f"{source} ({split}) row {index + 1}")
        yield replace(record, class_names=class_names)
