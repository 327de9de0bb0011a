"""Make short texts that a regular expression matches."""

import re
import warnings
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any

_MOST_REPEATS = 64
_LONGEST = 200
# Each example takes another branch at a choice, and another member of a set.
_EXAMPLES = 4
_CANDIDATES = "ax7 .é!\n"
_CATEGORIES = {
    "CATEGORY_DIGIT": r"\d",
    "CATEGORY_NOT_DIGIT": r"\D",
    "CATEGORY_SPACE": r"\s",
    "CATEGORY_NOT_SPACE": r"\S",
    "CATEGORY_WORD": r"\w",
    "CATEGORY_NOT_WORD": r"\W",
}


def examples_of(pattern: str) -> list[str]:
    """Return a few distinct matches, or none if the pattern is no regular expression."""
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = _parser.parse(pattern)
        examples = [_spelt(parsed, choice, {}) for choice in range(_EXAMPLES)]
    except (re.error, RecursionError, OverflowError):
        return []
    return [each for each in dict.fromkeys(examples) if each]


def _spelt(parts: Iterable[Any], choice: int, groups: dict[int, str]) -> str:
    return "".join(_part(str(kind), value, choice, groups) for kind, value in parts)[:_LONGEST]


def _part(kind: str, value: Any, choice: int, groups: dict[int, str]) -> str:
    if kind == "LITERAL":
        return chr(value)
    if kind in ("ANY", "NOT_LITERAL"):
        return "x" if value == ord("a") else "a"
    if kind == "IN":
        return _member(value, choice)
    if kind == "BRANCH":
        branches = value[1]
        return _spelt(branches[choice % len(branches)], choice, groups)
    if kind == "SUBPATTERN":
        groups[value[0]] = _spelt(value[-1], choice, groups)
        return groups[value[0]]
    if kind.endswith("_REPEAT"):
        least, most, body = value
        count = min(max(least, 2), most, _MOST_REPEATS) if choice % 2 == 0 else least
        return _spelt(body, choice, groups) * min(count, _LONGEST)
    return groups.get(value, "") if kind == "GROUPREF" else ""


def _member(items: list[Any], choice: int) -> str:
    def holds(kind: str, value: Any, character: str) -> bool:
        if kind == "RANGE":
            return value[0] <= ord(character) <= value[1]
        if kind == "CATEGORY":
            return bool(re.match(_CATEGORIES[str(value)], character))
        return kind == "LITERAL" and value == ord(character)

    named = [(str(kind), value) for kind, value in items]
    if named[0][0] == "NEGATE":
        members = [c for c in _CANDIDATES if not any(holds(*item, c) for item in named)]
        return members[choice % len(members)] if members else ""
    kind, value = named[choice % len(named)]
    if kind == "CATEGORY":
        return next(c for c in _CANDIDATES if holds(kind, value, c))
    return chr(value[-1] if kind == "RANGE" else value)
