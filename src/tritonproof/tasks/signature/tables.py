"""Send a table's rows to a deployment: each column as an input, or many as one matrix."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np

from tritonproof.core.names import loose_name, namesake
from tritonproof.data.recordings.requests import RecordedRequest, RecordedTensor
from tritonproof.data.records import PlainExample, Record
from tritonproof.errors import InputError, did_you_mean
from tritonproof.tasks.signature.cells import decimal_mark, is_gap, number_in
from tritonproof.tensors import DYNAMIC, FLOAT_TYPES, TensorInfo

_NUMBERING = re.compile(r"id|unnamed:_\d+|_*index_level_\d+_*")
_PANDAS_GAPS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None")
_SHOWN_COLUMNS = 12
_SHOWN_CHARACTERS = 120


@dataclass(frozen=True)
class Table:
    """What all the rows of a table share."""

    source: str
    columns: tuple[str, ...]
    # Those that hold numbers, and those that hold lists.
    numeric: frozenset[str]
    lists: frozenset[str]
    decimal_mark: str | None
    label: str | None

    @classmethod
    def of(cls, records: Sequence[Record], source: str, label: str | None) -> "Table":
        """Look through all the records."""
        columns = tuple(dict.fromkeys(n for each in records for n in (*each.header, *each.fields)))
        # A text may look like a number by chance, so only columns of numbers tell the mark.
        telling = [name for name in columns if _holds_numbers(records, name, None)]
        untyped = (each.fields for each in records if each.untyped)
        mark = decimal_mark(row[name] for row in untyped for name in telling if name in row)
        lists = {name for name in columns if isinstance(_first(records, name), list | np.ndarray)}
        numeric = (name for name in columns if _holds_numbers(records, name, mark))
        return cls(source, columns, frozenset(numeric), frozenset(lists), mark, label)


def _first(records: Sequence[Record], column: str) -> Any:
    filled = (each for each in records if each.fields.get(column) is not None)
    return next((each.value(column) for each in filled), None)


def _holds_numbers(records: Sequence[Record], column: str, mark: str | None) -> bool:
    """A few other cells are mistakes, which are named when they are sent."""
    cells = (each.fields.get(column) for each in records)
    return sum(1 if _is_number(cell, mark) else -1 for cell in cells if not is_gap(cell)) >= 0


def _is_number(value: Any, mark: str | None) -> bool:
    # A number whose mark is in doubt is one still, and is refused when it is sent.
    for each in mark or ".,":
        with suppress(ValueError):
            number_in(value, each)
            return True
    return False


@dataclass(frozen=True)
class Row(PlainExample):
    """One row of a table, with its label if it has one."""

    record: Record
    table: Table
    label: Any = None

    @property
    def labelled(self) -> bool:
        return self.label is not None

    @property
    def summary(self) -> str:
        """Its cells, and a hash by which a golden file can tell it from another."""
        cells = ", ".join(f"{name} {value}" for name, value in self.record.fields.items())
        if len(cells) <= _SHOWN_CHARACTERS:
            return cells
        return f"{cells[:_SHOWN_CHARACTERS]}... ({sha256(ascii(cells).encode()).hexdigest():.8})"

    def refusal(self, error: Exception) -> InputError:
        """Return the error for a reference that does not take this row."""
        return self.record.mistake(f"the reference refuses it: {error}. Mend or remove it.")


@dataclass(frozen=True)
class ColumnBinding:
    """Says which columns fill each input."""

    table: Table
    inputs: Mapping[TensorInfo, tuple[str, ...]]
    # Where the order of a matrix's columns comes from.
    order: str
    # By column, what the estimator saw in place of a cell: with its spaces, or as a gap.
    spellings: Mapping[str, Mapping[str, str]]

    @classmethod
    def of(
        cls,
        table: Table,
        inputs: Sequence[TensorInfo],
        wanted: Sequence[str],
        order: str,
        categories: Mapping[str, Sequence[str]],
    ) -> "ColumnBinding":
        """Bind inputs to their namesakes, and the rest to the other columns, or those `wanted`."""
        chosen = {name: namesake(name, table.columns) for name in wanted}
        for name in wanted:
            if chosen[name] is None:
                raise InputError(
                    f"{table.source} has no column '{name}', which the model takes. "
                    f"{did_you_mean(name, table.columns)} Name it with --column '{name}=NAME'."
                )
        bound: dict[TensorInfo, tuple[str, ...]] = {}
        for info in inputs:
            column = namesake(info.name, table.columns)
            if column and (column in table.lists or _width(info) in (1, None)):
                bound[info] = (column,)
        left = [info for info in inputs if info not in bound and not info.optional]
        taken = {table.label, *(column for [column] in bound.values())}
        spare = list(filter(None, chosen.values()))
        spare = spare or [name for name in table.columns if not _NUMBERING.fullmatch(name)]
        spare = [name for name in spare if name not in taken]
        for info in left:
            bound[info] = _columns_for(info, left, spare, table, is_chosen=bool(wanted))
        spellings = {
            column: dict.fromkeys(_PANDAS_GAPS, "") | {each.strip(): each for each in known}
            for name, known in categories.items()
            if (column := namesake(name, table.columns))
        }
        return cls(table, {info: bound[info] for info in inputs if info in bound}, order, spellings)

    @property
    def matrices(self) -> dict[str, tuple[str, ...]]:
        """The columns of each input that has several."""
        return {info.name: columns for info, columns in self.inputs.items() if len(columns) > 1}

    def notes(self) -> Iterator[str]:
        """Say how the columns were bound."""
        single = {info.name: own[0] for info, own in self.inputs.items() if len(own) == 1}
        namesakes = [own for name, own in single.items() if loose_name(name) == loose_name(own)]
        if namesakes:
            yield f"Sent each of these columns as the input of its name: {_listed(namesakes)}."
        for name, column in single.items():
            if column not in namesakes:
                yield f"Sent the column {column} as '{name}', the only candidate left."
        for name, columns in self.matrices.items():
            yield f"Sent these columns as '{name}', {self.order}: {_listed(columns)}."
        used = {self.table.label, *(column for own in self.inputs.values() for column in own)}
        unused = [n for n in self.table.columns if n not in used and not _NUMBERING.fullmatch(n)]
        if unused:
            advice = "" if self.table.label else " Name a label with --column label=NAME."
            yield f"No input takes these columns: {_listed(unused)}.{advice}"

    def request(self, row: Row) -> RecordedRequest:
        """Return the row as a request. An optional input whose cell is empty is left out."""
        tensors = {}
        for info, columns in self.inputs.items():
            if info.optional and all(row.record.fields.get(name) is None for name in columns):
                continue
            values = [value for name in columns for value in self._values(row.record, name, info)]
            shape = _shape_for(info, len(values))
            # A batch of fixed size is filled up with copies.
            copies = max(math.prod(shape) // max(len(values), 1), 1)
            copies = copies if len(shape) > 1 and shape[0] == copies else 1
            tensors[info.name] = RecordedTensor(values * copies, shape, "request")
        return RecordedRequest(row.id, row.record.where, [tensors])

    def _values(self, record: Record, column: str, info: TensorInfo) -> list[Any]:
        cells = [record.fields.get(column)]
        if column in self.table.lists and (info.datatype != "BYTES" or not record.untyped):
            cells = np.ravel(np.asarray(record.value(column), object)).tolist()
        if info.datatype == "BYTES":
            spellings = self.spellings.get(column, {}) if record.untyped else {}
            return [spellings.get(str(text), text) for text in map(_as_text, cells)]
        if info.datatype not in FLOAT_TYPES and any(map(is_gap, cells)):
            raise record.mistake(
                f"'{column}' is empty, and the {info.datatype} input '{info.name}' has no way to "
                "say so. Fill it in, or remove the row."
            )
        try:
            return [number_in(cell, self.table.decimal_mark) for cell in cells]
        except ValueError as error:
            raise record.mistake(
                f"'{info.name}' takes numbers, and in '{column}', {error}. Write it like 1234.5."
            ) from None


def _as_text(cell: Any) -> str | bytes:
    if isinstance(cell, str | bytes):
        return cell
    if isinstance(cell, dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if is_gap(cell) else str(cell)


def _width(info: TensorInfo) -> int | None:
    """How many values a row of this input has, or None if that is free."""
    own = info.shape[1:] or info.shape
    return None if DYNAMIC in own else math.prod(own)


def _shape_for(info: TensorInfo, count: int) -> tuple[int, ...]:
    """The last free axis takes what the fixed ones leave, and any other has one element."""
    shape = [1 if size == DYNAMIC else size for size in info.shape]
    free = [
        axis
        for axis, size in enumerate(info.shape)
        if size == DYNAMIC and (axis or len(shape) == 1)
    ]
    if free:
        shape[free[-1]] = max(count // math.prod(shape[1:] or [1]), 1)
    return tuple(shape)


def _columns_for(
    info: TensorInfo, left: Sequence[TensorInfo], spare: list[str], table: Table, is_chosen: bool
) -> tuple[str, ...]:
    """Return the columns of an input that has no namesake: all that are spare, or of its type."""
    is_text = info.datatype == "BYTES"
    rivals = [each.name for each in left if (each.datatype == "BYTES") == is_text]
    if len(rivals) > 1:
        flags = " ".join(f"--column '{name}=NAME'" for name in rivals[:_SHOWN_COLUMNS])
        raise InputError(
            f"{table.source} has no column for the input '{info.name}'. It has "
            f"{_listed(table.columns)}. Say which is which with {flags}."
        )
    of_type = [name for name in spare if (name in table.numeric | table.lists) != is_text]
    options = [of_type] if len(left) > 1 else [spare] if is_chosen else [of_type, spare]
    width = _width(info)
    for columns in options:
        is_one_list = len(columns) == 1 and columns[0] in table.lists
        if (
            is_one_list
            or len(columns) == width
            or (width is None and columns and (is_chosen or columns is of_type))
        ):
            return tuple(columns)
    raise InputError(
        f"The input '{info.name}' takes {width or 'some'} values in a row, and {table.source} has "
        f"{len(spare)} columns for it: {_listed(spare) or 'none'}. Name a label with --column "
        "label=NAME, or list the columns in order with --option columns=A,B."
    )


def _listed(names: Sequence[str]) -> str:
    more = f", and {len(names) - _SHOWN_COLUMNS:,} more" if names[_SHOWN_COLUMNS:] else ""
    return ", ".join(names[:_SHOWN_COLUMNS]) + more
