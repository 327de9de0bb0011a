"""Turn any data into examples for a black box: files if it names some, and else a table's rows."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from tritonproof.core.names import loose_name
from tritonproof.data.folders import SUFFIXES
from tritonproof.data.records import Record
from tritonproof.disk_lists import spooled
from tritonproof.spec import Spec
from tritonproof.tasks.audio.sound_examples import AUDIO_COLUMNS
from tritonproof.tasks.audio.word_errors import transcript_in
from tritonproof.tasks.media import file_columns, media_in
from tritonproof.tasks.signature.answers import Scoring, class_key
from tritonproof.tasks.signature.cells import is_gap, number_in
from tritonproof.tasks.signature.files import GivenFile
from tritonproof.tasks.signature.tables import Row, Table

FILE_COLUMNS = {"image": file_columns("image", "img"), "audio": AUDIO_COLUMNS}
LABEL_COLUMNS = ("label", "labels", "target", "class", "y")
_TELLING_ROWS = 8


def read_examples(
    records: Sequence[Record], spec: Spec, features: Sequence[str], classes: Sequence[Any] | None
) -> tuple[Sequence[GivenFile | Row], Scoring]:
    """Return the examples, and how they are scored.

    `features` are the columns that the model is known to take. `classes` is as for `Scoring.of`.
    """
    taken = set(map(loose_name, features))
    present = {name for record in records for name in record.fields}
    column = next((name for name in LABEL_COLUMNS if name in present - taken), None)
    kind = next(filter(None, map(_kind_of_file, records[:_TELLING_ROWS])), None)
    if records and not (kind or features):
        _require_header(records[0])
    if kind == "audio" and not column and any(map(transcript_in, records)):
        return _files(records, kind, list(map(transcript_in, records)), spec), Scoring(
            "transcripts"
        )
    known = set(map(class_key, classes or ()))
    if not column and any(class_key(each.fields.get("folder")) in known for each in records):
        column = "folder"
    table = Table.of(() if kind else records, str(spec.data.source), column)
    labels = [_label(record, column, table) for record in records]
    scoring = Scoring.of([each for each in labels if each is not None], classes)
    if kind:
        return _files(records, kind, labels, spec), scoring
    pairs = enumerate(zip(records, labels, strict=True), 1)
    rows = (Row(each.identifier(n), each, table, label) for n, (each, label) in pairs)
    return spooled(rows), scoring


def _require_header(first: Record) -> None:
    """Columns may be numbered, or named by a measure such as a wavelength, in its order."""
    numbers = [each for each in first.header if re.fullmatch(r"_?\d+([.,]\d+)?", each)]
    values = [float(each.replace("_", "-").replace(",", ".")) for each in numbers]
    is_telling = len(values) >= _TELLING_ROWS or all(map(str.isdecimal, numbers))
    has_trend = is_telling and values in (sorted(values), sorted(values, reverse=True))
    if 2 * len(numbers) > len(first.header) and not has_trend:
        raise first.mistake("the row above holds numbers. Add a first row that names the columns.")


def _kind_of_file(record: Record) -> str | None:
    """Say whether a record holds a picture or a sound, or names a file of one."""
    for kind, columns in FILE_COLUMNS.items():
        for column in columns:
            value = record.fields.get(column)
            if isinstance(value, bytes | dict) and column == kind:
                return kind
            is_path = isinstance(value, str) and "://" not in value
            if is_path and PurePath(str(value).strip()).suffix.lower() in SUFFIXES[kind]:
                return kind
    return None


def _files(
    records: Sequence[Record], kind: str, labels: Sequence[Any], spec: Spec
) -> Sequence[GivenFile]:
    return spooled(
        media_in(GivenFile, record, number, FILE_COLUMNS[kind], spec, kind=kind, label=label)
        for number, (record, label) in enumerate(zip(records, labels, strict=True), 1)
    )


def _label(record: Record, column: str | None, table: Table) -> Any:
    """Return a number if the label is one, and None if there is none."""
    value = record.fields.get(column or "")
    # A class may be called "none".
    if is_gap(value) and (column in table.numeric or not isinstance(value, str)):
        return None
    try:
        return value if is_gap(value) else number_in(value, table.decimal_mark)
    except ValueError:
        return value
