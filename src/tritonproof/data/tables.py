"""Read CSV, TSV and plain text, as editors and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tritonproof.core.names import plain_name
from tritonproof.data.conll import conll_records, is_conll
from tritonproof.data.json_files import json_records, read_data_text
from tritonproof.data.records import ANY_COLUMN, ReadOptions, Record
from tritonproof.errors import InputError

MAX_TITLE_LINES = 20
_DELIMITERS = ",;\t|"
_LONGEST_LINE = 65536
_SAMPLED_ROWS = 60
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_WHOLLY_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# GLUE's files are never quoted. These are the columns of those whose names no task would know.
_GLUE_NAMES = {"#1_string": "sentence1", "#2_string": "sentence2", "quality": "label"}
_GLUE_NAMES |= {"gold_label": "label", "is_duplicate": "label"}
_COLA = ["source", "label", "original_mark", "sentence"]
_COLA_ROW = re.compile(r"\w+(-\w+)*\t[01]\t[*?]*\t[^\t]+")

Rows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class _Header:
    # Counted from 0.
    line: int
    delimiter: str
    names: list[str]


def read_table(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each row of a CSV or TSV file, finding its header and delimiter."""
    lines = _lines(read_data_text(path, options))
    usual = "\t" if ".tsv" in path.name.lower() else ","
    if ANY_COLUMN in options.columns and (header := _header_by_form(lines, usual + _DELIMITERS)):
        return _table_records(path, lines, header)
    header = _find_header(lines, options, usual + _DELIMITERS)
    if is_conll(lines, options, bool(header and not header.line)):
        return conll_records(path, lines, options)
    if header is None and any(map(str.strip, lines)):
        first = next(line for line in lines if line.strip())
        if ANY_COLUMN in options.columns:
            raise InputError(
                f"{path}: no line names the columns. The file starts with {first!r:.80}. "
                "Add a header."
            )
        raise InputError(
            f"{path}: no header names a column that the task reads "
            f"({', '.join(sorted(options.columns))}). The file starts with {first!r:.80}. "
            "Add a header, or name your columns with --column OURS=YOURS."
        )
    return _table_records(path, lines, header) if header else iter(())


def read_plain(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each line, unless the content is JSON, CoNLL or a table with tabs."""
    text = read_data_text(path, options)
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return json_records(path, text)
    lines = _lines(text)
    header = _header_by_form(lines, "\t") if ANY_COLUMN in options.columns else None
    header = header or _find_header(lines, options, "\t")
    if is_conll(lines, options, bool(header and not header.line and len(header.names) > 1)):
        return conll_records(path, lines, options)
    if header and len(header.names) > 1:
        return _table_records(path, lines, header)
    numbered = enumerate(lines, 1)
    return (Record({"text": line.strip()}, f"{path}:{n}") for n, line in numbered if line.strip())


def read_conll(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each sentence of a CoNLL file."""
    return conll_records(path, _lines(read_data_text(path, options)), options)


def _lines(text: str) -> list[str]:
    # Files joined with `cat` keep each part's byte-order mark.
    return [line.lstrip("\ufeff") for line in text.split("\n")]


def _find_header(lines: list[str], options: ReadOptions, delimiters: str) -> _Header | None:
    best = None
    best_rank = (0, 0)
    filled = list(
        islice((pair for pair in enumerate(lines) if pair[1].strip()), MAX_TITLE_LINES + 1)
    )
    if filled and all(_COLA_ROW.fullmatch(line.rstrip()) for _, line in filled):
        return _Header(filled[0][0] - 1, "\t", _COLA)
    for delimiter in delimiters:
        widths: list[int] = []
        for number, line in filled:
            cells = next(
                csv.reader([line[:_LONGEST_LINE]], delimiter=delimiter, skipinitialspace=True)
            )
            names = _column_names(cells, options)
            known = len(options.columns & set(names))
            width = sum(map(bool, names))
            rank = (known, width)
            # Under two lines of its own width, it is a row of data that holds a column's name.
            if known and (width < 2 or widths.count(width) < 2):
                is_later = best is not None and best_rank[1] > 1 and number > best.line
                if rank > best_rank and not is_later:
                    best = _Header(number, delimiter, names)
                    best_rank = rank
                if width > 1:
                    break
            widths.append(width)
    return best


def _header_by_form(lines: list[str], delimiters: str) -> _Header | None:
    """Find a header of unknown names: the first line that is as wide as the rows under it."""
    filled = list(islice((n for n, line in enumerate(lines) if line.strip()), MAX_TITLE_LINES + 1))
    found = []
    # TSV files often hold lone quotes.
    dialects = [(each, '"') for each in delimiters] + [("\t", None)]
    for delimiter, quote in dialects:
        for number in filled:
            sample = (
                line[:_LONGEST_LINE] + "\n" for line in lines[number : number + _SAMPLED_ROWS]
            )
            with suppress(csv.Error):
                rows = csv.reader(
                    sample, delimiter=delimiter, quotechar=quote, skipinitialspace=True
                )
                if header := _as_header(number, delimiter, list(rows)):
                    found.append(header)
                    break
    return max(found, key=lambda each: (sum(map(bool, each.names)), -each.line), default=None)


def _as_header(line: int, delimiter: str, rows: list[list[str]]) -> _Header | None:
    cells, *below = rows
    below = [row for row in below if any(map(str.strip, row))]
    names = [plain_name(cell) for cell in cells]
    named = sum(map(bool, names))
    as_wide = [row for row in below if len(row) == len(cells)]
    # A title has fewer words than the rows have cells. pandas gives its index no name.
    has_names = all(any(names[n : n + 1]) for row in as_wide for n in _filled(row) if n)
    if named == 1 and set(_DELIMITERS) & set("".join(cells)):
        return None
    if not (named and has_names and 2 * len(as_wide) > len(below)):
        return None
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell.strip())]
    if len(numbers) == named and numbers != [str(n) for n in range(named)]:
        return _Header(line - 1, delimiter, [f"column_{n}" for n in range(1, len(cells) + 1)])
    return _Header(line, delimiter, names)


def _filled(cells: list[str]) -> list[int]:
    return [number for number, cell in enumerate(cells) if cell.strip()]


def _column_names(cells: list[str], options: ReadOptions) -> list[str]:
    names = [plain_name(cell) for cell in cells]
    is_glue = {"#1_string", "sentence1", "question1"} & set(names) and "label" not in names
    renamed = {k: v for k, v in _GLUE_NAMES.items() if is_glue and k not in options.columns}
    return [renamed.get(name, name) for name in names]


def _table_records(path: Path, lines: list[str], header: _Header) -> Iterator[Record]:
    names = header.names
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{path}:{header.line + 1}: two columns are named '{twice}'. Keep one.")
    width = max(index for index, name in enumerate(names) if name) + 1
    heading = lines[header.line] if header.line >= 0 else ""
    columns = tuple(filter(None, names))
    for line, cells in _rows(path, lines, header):
        repeats = [plain_name(cell) for cell in cells] == names or lines[line - 1] == heading
        if repeats or not any(map(str.strip, cells)):
            continue
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise InputError(
                f"{path}:{line}: this row has {len(cells)} cells and the header {width}. "
                f"Quote text that holds {header.delimiter!r}, and remove any notes or totals."
            )
        pairs = zip(names, cells, strict=False)
        fields = {name: cell.strip() for name, cell in pairs if name and cell.strip()}
        yield Record(fields, f"{path}:{line}", untyped=True, header=columns)


def _rows(path: Path, lines: list[str], header: _Header) -> Rows:
    body = lines[header.line + 1 :]
    start = header.line + 2
    tabs = len(header.names) - 1
    if (
        header.delimiter == "\t"
        and tabs
        and all(row.count("\t") == tabs for row in body if row.strip())
    ):
        # TSV files often hold lone quotes, which a CSV parser would let swallow the next rows.
        rows = [line.split("\t") for line in body]
        quoted = _was_quoted(rows, lines[header.line] if header.line >= 0 else "")
        for number, cells in enumerate(rows, start):
            yield number, [_unquoted(cell) for cell in cells] if quoted else cells
        return
    reader = csv.reader(
        io.StringIO("\n".join(body)), delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    number = start
    limit = csv.field_size_limit(2**31 - 1)
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}:{number}: a quoted cell is not closed properly ({error}). "
            "Put the whole cell in quotes, and double any quote inside it."
        ) from error
    finally:
        csv.field_size_limit(limit)


def _was_quoted(rows: list[list[str]], heading: str) -> bool:
    """Say whether quotes around a cell were added by what wrote the file, or belong to the text.

    A spreadsheet doubles every quote, and quotes only the cells that need it, or else all of them.
    """
    cells = [cell.strip() for row in rows for cell in row if '"' in cell]
    if not all(map(_WHOLLY_QUOTED.fullmatch, cells)):
        return False
    columns = zip(*(row for row in rows if any(map(str.strip, row))), strict=True)
    whole_column = any(len(each) > 1 and all('"' in cell for cell in each) for each in columns)
    needed = all(re.search('[",;]', cell[1:-1]) for cell in cells)
    doubled = any('"' in cell[1:-1] for cell in cells)
    for_commas = len(cells) > 1 and all('"' in cell for row in rows for cell in row if "," in cell)
    return '"' in heading or whole_column or (needed and (doubled or for_commas))


def _unquoted(cell: str) -> str:
    match = _WHOLLY_QUOTED.fullmatch(cell.strip())
    return match[1].replace('""', '"') if match else cell
