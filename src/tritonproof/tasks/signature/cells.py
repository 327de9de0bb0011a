"""Read a table's cells as numbers, however a spreadsheet has spelt them."""

import math
import re
from collections.abc import Iterable
from typing import Any

# These are the words that pandas and spreadsheets write for a gap.
_GAPS = {"", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "<na>", "?"}
_TRUTHS = {"true": 1, "false": 0}
_SPACES = re.compile(r"(?<=\d)[ '\u00a0\u202f](?=\d{3})")
# One mark with three digits after it may as well part thousands.
_IN_DOUBT = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_DECIMAL = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}(\{other}\d{{3}})+)(\{mark}\d*)?(?<=[\d.])(e[-+]?\d+)?",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark that these cells write decimals with, or None if they do not show it."""
    counts = dict.fromkeys(_WITH_DECIMAL, 0)
    for cell in cells:
        if ("," in cell or "." in cell) and not _IN_DOUBT.fullmatch(cell):
            text = _SPACES.sub("", cell)
            for mark, pattern in _WITH_DECIMAL.items():
                counts[mark] += bool(pattern.fullmatch(text))
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def is_gap(value: Any) -> bool:
    """Say whether a cell of numbers holds none."""
    if isinstance(value, str):
        return value.strip().lower() in _GAPS
    return value is None or (isinstance(value, float) and math.isnan(value))


def number_in(value: Any, mark: str | None) -> int | float:
    """Return a cell's number, which is NaN for a gap. Raises ValueError, which says what it is."""
    if is_gap(value):
        return math.nan
    if isinstance(value, int | float):
        return value
    text = _SPACES.sub("", str(value).strip().lower().replace("\u2212", "-"))
    if text in _TRUTHS:
        return _TRUTHS[text]
    if text.lstrip("+-") in ("inf", "infinity"):
        return float(text)
    if mark is None and "," in text and _IN_DOUBT.fullmatch(text):
        raise ValueError(f"{value!r} may have a decimal comma, or one between thousands")
    mark = mark or "."
    if not _WITH_DECIMAL[mark].fullmatch(text) or not re.search(r"\d", text):
        raise ValueError(f"{value!r:.40} is no number")
    text = text.replace("," if mark == "." else ".", "").replace(",", ".")
    return int(text) if text.lstrip("+-").isdecimal() else float(text)
