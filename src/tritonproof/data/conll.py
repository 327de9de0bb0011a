"""Read CoNLL files, which have a word on each line and a blank line after each sentence."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from statistics import mode

from tritonproof.core.names import plain_name
from tritonproof.data.records import ReadOptions, Record
from tritonproof.errors import InputError

_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
# Part-of-speech tags have no prefix, so only their shape gives such a file away.
_PLAIN_TAG = re.compile(r"[A-Z][A-Z$-]{0,7}|[^\w\s]{1,2}")
_TAG_HEADING = re.compile(r"((ner|pos|bio|iob)_?)?(tags?|labels?)|ner|entity")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_SAMPLED_LINES = 200

# A line's number and its cells. A blank line has none.
Row = tuple[int, list[str]]


def is_conll(lines: Sequence[str], options: ReadOptions, has_header: bool) -> bool:
    """Say whether nearly all of the first lines are a word and its tag.

    `has_header` says that the first line names a column which the task reads.
    """
    rows = [cells for _, cells in _rows(lines[:_SAMPLED_LINES])]
    filled = [cells for cells in rows if cells]
    if len(filled) < 2 or not _mostly(len(row) > 1 and " " not in "".join(row) for row in filled):
        return False
    has_gaps = [] in rows[rows.index(filled[0]) : -1]
    if _tag_column(filled) is not None:
        return has_gaps or not has_header
    may_be_plain = has_gaps and not has_header and "tokens" in options.columns
    return may_be_plain and _mostly(_PLAIN_TAG.fullmatch(row[-1]) for row in filled)


def conll_records(path: Path, lines: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each sentence. A task that tags no words gets its text alone."""
    rows = list(_rows(lines))
    sample = list(islice((cells for _, cells in rows if cells), _SAMPLED_LINES))
    width = mode(map(len, sample or [[]]))
    tags = _tag_column(sample)
    tags = width - 1 if tags is None else tags
    # Some files start each line with the word's number, or with its tag.
    is_numbered = tags > 1 and all(cells[0].isdigit() for cells in sample)
    words = 1 if is_numbered or (tags == 0 and width > 1) else 0
    for has_words, group in groupby(rows, lambda row: bool(row[1])):
        if not has_words:
            continue
        numbers, sentence = zip(*group, strict=True)
        for number, cells in zip(numbers, sentence, strict=True):
            if len(cells) != width:
                raise InputError(
                    f"{path}:{number}: most lines have {width} columns, and this one has "
                    f"{len(cells)}. Give each word a line with its tag, and remove any notes."
                )
        tokens = [cells[words] for cells in sentence]
        fields = {"tokens": tokens}
        if width > 1:
            fields["tags"] = [cells[tags] for cells in sentence]
        where = f"{path}:{numbers[0]}"
        yield Record(fields if "tokens" in options.columns else {"text": " ".join(tokens)}, where)


def _rows(lines: Sequence[str]) -> Iterator[Row]:
    """Yield the lines of words and the blank ones, without comments and headings."""
    in_sentence = False
    for number, line in enumerate(lines, 1):
        cells = _cells(line)
        is_tagged = any(map(_ENTITY_TAG.fullmatch, cells))
        is_heading = cells[1:] and not is_tagged and _TAG_HEADING.fullmatch(plain_name(cells[-1]))
        is_word = (is_tagged and "=" not in cells[1:]) or cells == ["#", "#"]
        is_comment = re.match(r"#\s", line) and not is_word
        if not in_sentence and (is_comment or is_heading):
            continue
        cells = [] if cells[:1] == ["-DOCSTART-"] else cells
        in_sentence = bool(cells)
        yield number, cells


def _cells(line: str) -> list[str]:
    """Only tabs and plain spaces part the columns, since a word may be any other character."""
    text = line.strip(" \t")
    cells = re.split(r" *\t[ \t]*" if "\t" in text else " +", text) if text.strip() else []
    quotes_all = len(cells) > 1 and all(map(_QUOTED.fullmatch, cells))
    return [word for cell in cells if (word := _unquoted(cell, quotes_all))]


def _unquoted(cell: str, quotes_all: bool) -> str:
    """A spreadsheet quotes every cell, or else those that hold a quote or a delimiter."""
    match = _QUOTED.fullmatch(cell)
    was_added = match and (quotes_all or re.search('[",;]', match[1]))
    return cell[1:-1].replace('""', '"') if was_added else cell


def _tag_column(rows: Sequence[list[str]]) -> int | None:
    """Return the last column that holds entity tags. Chunk tags, which look alike, come before."""
    for column in range(max(map(len, rows), default=0) - 1, -1, -1):
        if _mostly(len(row) > column and _ENTITY_TAG.fullmatch(row[column]) for row in rows):
            return column
    return None


def _mostly(findings: Iterable[object]) -> bool:
    found = list(map(bool, findings))
    return sum(found) >= 0.8 * len(found)
