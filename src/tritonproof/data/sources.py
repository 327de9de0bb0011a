"""Choose the reader for the source that `--data` names: a file, a folder or a `datasets` id."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tritonproof.core.names import plain_name
from tritonproof.data import coco, folders
from tritonproof.data.arrays import read_array_rows
from tritonproof.data.hub import read_dataset
from tritonproof.data.json_files import read_json
from tritonproof.data.parquet import read_parquet
from tritonproof.data.paths import chosen_split, files_under
from tritonproof.data.records import ANY_COLUMN, ReadOptions, Record
from tritonproof.data.tables import read_conll, read_plain, read_table
from tritonproof.data.yolo import YAML_SUFFIXES, YoloSet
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
    if ANY_COLUMN not in columns and (unknown := sorted(set(renamed) - set(columns))):
        hint = did_you_mean(unknown[0], columns)
        raise InputError(f"--column: the task reads no '{unknown[0]}'. {hint}")
    options = ReadOptions(frozenset([*columns, *renamed.values()]), data.encoding, data.root)
    records = _read(source, data, options, limit)
    return _with_columns(records, renamed, source) if renamed else iter(records)


def _read(source: str, data: DataSpec, options: ReadOptions, limit: int | None) -> Iterable[Record]:
    path = Path(source)
    if path.is_dir() and any(path.glob("*.source")):
        return folders.read_line_pairs(path, data.split, options)
    if path.is_dir() and _may_hold_media(path, options):
        return _read_media(path, data.split, options)
    if path.is_dir() or not looks_like_path(source):
        return read_dataset(source, data, limit)
    if not path.exists():
        raise InputError(f"The data file {path} does not exist. Check the path.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    reads_pictures = "image" in options.columns
    if reads_pictures and suffix in YAML_SUFFIXES:
        return YoloSet.described_in(path, data.split, options).records(options)
    if data.config or data.split:
        raise InputError(f"{path} is a file, so it has no config or split. Leave them out.")
    if reads_pictures and suffix == ".json" and coco.is_coco(path, options):
        return coco.read_coco(path, options)
    if suffix not in READERS:
        raise InputError(
            f"Cannot read '{suffix}' files such as {path}. "
            "Use JSON, JSON Lines, CSV, TSV, CoNLL, Parquet or plain text."
        )
    return READERS[suffix](path, options)


def _may_hold_media(folder: Path, options: ReadOptions) -> bool:
    if ANY_COLUMN not in options.columns:
        return bool(options.columns & folders.SUFFIXES.keys())
    suffixes = {suffix for each in folders.SUFFIXES.values() for suffix in each}
    return any(path.suffix.lower() in suffixes for path in files_under(folder))


def _read_media(folder: Path, split: str | None, options: ReadOptions) -> Iterable[Record]:
    """Read a folder in the layout of COCO, YOLO, Common Voice or `datasets`, or else its files."""
    if "image" in options.columns:
        if annotations := coco.files_by_split(folder):
            return coco.read_coco(annotations[chosen_split(annotations, split, folder)], options)
        if yolo := YoloSet.find(folder, split, options):
            return yolo.records(options)
    lists = {path.stem: path for path in sorted(folder.glob("*.tsv"))}
    if "audio" in options.columns and lists and (folder / "clips").is_dir():
        return read_table(lists[chosen_split(lists, split or _dev_split(lists), folder)], options)
    folder = folder / (split or "")
    tables = (path for suffix in (".csv", ".jsonl") for path in folder.glob(f"metadata{suffix}"))
    table = next(tables, None)
    if table is None:
        return folders.read_files(folder, options)
    return (_with_file(each, folder, options) for each in READERS[table.suffix](table, options))


def _dev_split(splits: Collection[str]) -> str | None:
    """Common Voice's `validated` holds its training clips too."""
    return next((name for name in ("dev", "test") if name in splits), None)


def _with_file(record: Record, folder: Path, options: ReadOptions) -> Record:
    path = folder / record.text("file_name").strip()
    column = folders.media_column([path], options)
    return replace(record, fields={**record.fields, column: str(path)})


def _with_columns(
    records: Iterable[Record], renamed: dict[str, str], source: str
) -> Iterator[Record]:
    seen: set[str] = set()
    for record in records:
        seen |= {*record.fields, *record.header}
        kept = {n: v for n, v in record.fields.items() if n not in {*renamed, *renamed.values()}}
        moved = {ours: record.fields[n] for ours, n in renamed.items() if n in record.fields}
        names = {
            ours: record.class_names[n] for ours, n in renamed.items() if n in record.class_names
        }
        yield replace(
            record,
            fields=kept | moved,
            class_names={**record.class_names, **names},
            header=_renamed_header(record.header, renamed),
        )
    if seen and (absent := sorted(set(renamed.values()) - seen)):
        raise InputError(f"{source} has no column '{absent[0]}'. {did_you_mean(absent[0], seen)}")


def _renamed_header(header: Sequence[str], renamed: dict[str, str]) -> list[str]:
    ours = {theirs: name for name, theirs in renamed.items()}
    return [ours.get(name, name) for name in header if name in ours or name not in renamed]
