"""Choose the reader for the source that `--data` names: a file, a folder or a `datasets` id."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tritonproof.data import folders
from tritonproof.data.arrays import read_array_rows
from tritonproof.data.hub import read_dataset
from tritonproof.data.json_files import read_json
from tritonproof.data.parquet import read_parquet
from tritonproof.data.records import ReadOptions, Record, plain_name
from tritonproof.data.tables import read_conll, read_plain, read_table
from tritonproof.errors import InputError, did_you_mean
from tritonproof.spec import DataSpec
from tritonproof.spec.loading import looks_like_path

READERS: dict[str, Callable[[Path, ReadOptions], Iterator[Record]]] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    **dict.fromkeys((".conll", ".bio", ".iob", ".iob2"), read_conll),
    ".parquet": read_parquet,
    ".npz": read_array_rows,
    ".txt": read_plain,
    "": read_plain,
}


def read_records(
    source: str, data: DataSpec, columns: Collection[str], limit: int | None = None
) -> Iterator[Record]:
    """Yield the records of a source, with the user's columns renamed to the task's.

    `columns` are the fields that the task reads, aliases included. `limit` is how many examples the
    caller will keep. It only spares downloads, so more records may come.
    """
    renamed = {plain_name(ours): plain_name(theirs) for ours, theirs in data.columns.items()}
    if unknown := sorted(set(renamed) - set(columns)):
        hint = did_you_mean(unknown[0], columns)
        raise InputError(f"--column: the task reads no '{unknown[0]}'. {hint}")
    options = ReadOptions(frozenset([*columns, *renamed.values()]), data.encoding)
    records = _read(source, data, options, limit)
    return _with_columns(records, renamed, source) if renamed else iter(records)


def _read(source: str, data: DataSpec, options: ReadOptions, limit: int | None) -> Iterable[Record]:
    path = Path(source)
    if path.is_dir() and any(path.glob("*.source")):
        return folders.read_line_pairs(path, data.split, options)
    if path.is_dir() and (media := options.columns & folders.SUFFIXES.keys()):
        return _read_media(path / (data.split or ""), min(media), options)
    if path.is_dir() or not looks_like_path(source):
        return read_dataset(source, data, limit)
    if not path.exists():
        raise InputError(f"The data file {path} does not exist. Check the path.")
    if data.config or data.split:
        raise InputError(f"{path} is a file, so it has no config or split. Leave them out.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in READERS:
        raise InputError(
            f"Cannot read '{suffix}' files such as {path}. "
            "Use JSON, JSON Lines, CSV, TSV, CoNLL, Parquet or plain text."
        )
    return READERS[suffix](path, options)


def _read_media(folder: Path, column: str, options: ReadOptions) -> Iterable[Record]:
    """A `metadata` table, as `datasets` lays such folders out, lists the files if there is one."""
    tables = (path for suffix in (".csv", ".jsonl") for path in folder.glob(f"metadata{suffix}"))
    table = next(tables, None)
    if table is None:
        return folders.read_files(folder, column, options)
    return (
        replace(each, fields={**each.fields, column: str(folder / each.text("file_name").strip())})
        for each in READERS[table.suffix](table, options)
    )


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
