"""Answers that are a set of items in JSON, such as entities. Their order and keys are free."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

# Each field is a list of its right spellings, or the least and the greatest right number.
Fields = Mapping[str, Sequence[Any]]

_KEYS = {
    "label": ("label", "entity_group", "entity", "type", "tag", "class", "entity_type", "category"),
    "text": ("word", "text", "span", "mention", "value"),
    "start": ("start", "begin", "start_char", "char_start", "start_offset"),
    "end": ("end", "stop", "end_char", "char_end", "end_offset"),
    "score": ("score", "confidence", "probability", "prob"),
}
_FIELD_OF_KEY = {key: field for field, keys in _KEYS.items() for key in keys}
_MAX_DEPTH = 4


def expected_items(
    required: Sequence[Fields], optional: Sequence[Fields] = (), spare: int = 0
) -> str:
    """Describe the right answers. Up to `spare` items that match none are let through."""
    return json.dumps({"required": required, "optional": optional, "spare": spare})


def parse_items(text: str) -> list[list[tuple[str | None, Any]]] | None:
    """Return each item's values, with the field that their key names. None if it is no JSON."""
    try:
        value = json.loads(text, parse_float=Decimal)
    except (ValueError, RecursionError):
        return None
    for _ in range(_MAX_DEPTH):
        # The list may be inside an object, or inside the list for a batch of one.
        inner = (
            list(value.values() if isinstance(value, dict) else value or ())
            if _nests(value)
            else []
        )
        lists = [each for each in inner if isinstance(each, list) and all(map(_nests, each))]
        if len(lists) != 1 or (isinstance(value, list) and len(value) > 1):
            break
        value = lists[0]
    if not _nests(value):
        return None
    return [list(_values(item, None)) for item in ([value] if isinstance(value, dict) else value)]


def answer_in(text: str) -> str:
    """Return a served answer, which may come inside an object in JSON, beside its score."""
    with suppress(ValueError, RecursionError, KeyError, TypeError):
        return str(json.loads(text)["answer"])
    return text


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)


def _values(item: Any, field: str | None, depth: int = 0) -> Iterator[tuple[str | None, Any]]:
    if not _nests(item):
        yield field, item
    elif depth < _MAX_DEPTH:
        pairs = item.items() if isinstance(item, dict) else ((None, each) for each in item)
        for key, value in pairs:
            yield from _values(value, _FIELD_OF_KEY.get(str(key).lower()), depth + 1)


def items_problem(text: str, expected: Mapping[str, Any], ignoring: str = "") -> str | None:
    """Say how the served items differ from the expected ones, but for the field `ignoring`."""
    served = parse_items(text)
    if served is None:
        return f"is {text!r:.60}, which is no list in JSON"
    left = [*expected["required"], *expected["optional"]]
    strays = []
    for rank, item in enumerate(sorted(served, key=_score, reverse=True)):
        match = next((each for each in left if _matches(item, rank, each, ignoring)), None)
        left = [each for each in left if each is not match]
        strays += [item] * (match is None)
    missing = [each for each in expected["required"] if any(each is other for other in left)]
    has = f"has {_shown(value for _, value in strays[0])}" if strays else ""
    lacks = f"lacks {_shown(v[0] for k, v in missing[0].items() if k != 'rank')}" if missing else ""
    if missing or len(strays) > expected["spare"]:
        return " and ".join(filter(None, (has, lacks)))
    return None


def _score(item: Sequence[tuple[str | None, Any]]) -> Any:
    return next((v for field, v in item if field == "score" and isinstance(v, Decimal | int)), 0)


def _shown(values: Iterator[Any]) -> str:
    shown = (f"{v:.4g}" if isinstance(v, float | Decimal) else str(v) for v in values)
    return f"({', '.join(shown):.80})"


def _matches(item: Sequence[tuple[str | None, Any]], rank: int, right: Fields, skip: str) -> bool:
    found = {skip}
    for field, value in item:
        # A value under a key that we do not know counts if it is right, and is ignored if not.
        names = (
            [field] if field and field in right else [name for name in right if name not in found]
        )
        fitting = [name for name in names if name != "rank" and _fits(value, name, right[name])]
        # Some say 'entity' for the words, and others for their label.
        if (
            not fitting
            and field == "label"
            and "text" in right
            and _fits(value, "text", right["text"])
        ):
            fitting = ["text"]
        if not fitting and field in right and field != skip:
            return False
        found.update(fitting[:1])
    is_placed = "text" in found or {"start", "end"} <= found or "text" not in right
    return "label" in found and is_placed and _fits(rank, "rank", right.get("rank", (rank, rank)))


def _fits(value: Any, field: str, right: Sequence[Any]) -> bool:
    if isinstance(value, str) and field == "text":
        # Tokenizers lose the case and the spacing of words.
        return _bare(value) in map(_bare, right)
    if isinstance(right[0], str) or not isinstance(value, int | Decimal):
        return bool(value in right)
    # A score may have been rounded for printing.
    places = -int(value.as_tuple().exponent) if isinstance(value, Decimal) else 0
    slack = 0.5 * 10.0 ** -max(places, 2)
    return bool(min(right) - slack <= float(value) <= max(right) + slack)


def _bare(text: str) -> str:
    return "".join(
        text.replace("##", "").replace("\u0120", "").replace("\u2581", "").lower().split()
    )
