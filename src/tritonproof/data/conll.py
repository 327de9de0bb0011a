"""Read CoNLL files, which have a word on each line and a blank line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from tritonproof.data.records import Record
from tritonproof.errors import InputError

_TAG = re.compile(r"O|[BIESLU]-\S+")
# Part-of-speech tags have no prefix, so only their shape gives such a file away.
_PLAIN_TAG = re.compile(r"[A-Z][A-Z$-]{0,7}|[^\w\s]{1,2}")
_NOT_A_WORD = re.compile(r"\s*(-DOCSTART-|# [\w .-]+ = |# id |# ?\w+: )")
_SAMPLED_LINES = 200


def is_conll(lines: Sequence[str]) -> bool:
    """Say whether nearly all of the first lines are a word and, in the last column, its tag."""
    rows = [_cells(line) for line in lines[:_SAMPLED_LINES] if not _NOT_A_WORD.match(line)]
    filled = [row for row in rows if row]
    widths = [len(row) for row in filled]
    if len(filled) < 2 or widths.count(max(widths, key=widths.count)) < 0.9 * len(filled):
        return False

    def mostly(tag: re.Pattern[str]) -> bool:
        return sum(len(r) > 1 and bool(tag.fullmatch(r[-1])) for r in filled) >= 0.8 * len(filled)

    has_gaps = any(not row for row in rows[: rows.index(filled[-1])])
    single_words = all(" " not in row[0] for row in filled)
    return single_words and (mostly(_TAG) or (has_gaps and mostly(_PLAIN_TAG)))


def conll_records(path: Path, lines: Sequence[str]) -> Iterator[Record]:
    """Yield a record for each sentence, with the first column as words and the last as tags."""
    rows = [(n, _cells(line)) for n, line in enumerate(lines, 1) if not _NOT_A_WORD.match(line)]
    width = next((len(cells) for _, cells in rows if cells), 0)
    for has_words, group in groupby(rows, lambda row: bool(row[1])):
        if not has_words:
            continue
        numbers, sentence = zip(*group, strict=True)
        for number, cells in zip(numbers, sentence, strict=True):
            if len(cells) != width:
                raise InputError(
                    f"{path}:{number}: this line has {len(cells)} columns and the first has "
                    f"{width}. Give each word a line, with its tag in the last column."
                )
        fields = {"tokens": [cells[0] for cells in sentence]}
        fields |= {"tags": [cells[-1] for cells in sentence]} if width > 1 else {}
        yield Record(fields, f"{path}:{numbers[0]}")


def _cells(line: str) -> list[str]:
    """Only tabs and plain spaces part the columns, since a word may be any other character."""
    text = line.strip(" \t")
    cells = re.split(r" *\t[ \t]*" if "\t" in text else " +", text) if text.strip() else []
    # A spreadsheet writes a lone quote as four.
    return ['"' if cell == '""""' else cell for cell in cells]
