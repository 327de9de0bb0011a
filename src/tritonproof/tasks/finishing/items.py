"""Answers that are a set of items in JSON, such as entities. Their order and keys are free."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

# Each field is a list of its right spellings, or the least and the greatest right number.
Fields = Mapping[str, Sequence[Any]]
# A served item's values, each with the field that its key names.
Item = Sequence[tuple[str | None, Any]]

BOX_FIELDS = ("xmin", "ymin", "xmax", "ymax")
_KEYS = {
    "label": ("label", "entity_group", "entity", "type", "tag", "class", "entity_type", "category"),
    "text": ("word", "text", "span", "mention", "value"),
    "start": ("start", "begin", "start_char", "char_start", "start_offset"),
    "end": ("end", "stop", "end_char", "char_end", "end_offset"),
    "score": ("score", "confidence", "probability", "prob"),
    "xmin": ("xmin", "x_min", "x1", "left"),
    "ymin": ("ymin", "y_min", "y1", "top"),
    "xmax": ("xmax", "x_max", "x2", "right"),
    "ymax": ("ymax", "y_max", "y2", "bottom"),
}
_FIELD_OF_KEY = {key: field for field, keys in _KEYS.items() for key in keys}
_MAX_DEPTH = 4
# White space, and the marks by which tokenizers show where words start.
_MARKS = re.compile(r"##|[\s\u0120\u2581]")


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


def items_problem(text: str, expected: Mapping[str, Any]) -> str | None:
    """Say how the served items differ from the expected ones, if they do."""
    served = parse_items(text)
    if served is None:
        return f"is {text!r:.60}, which is no list in JSON"
    by_score = sorted(range(len(served)), key=lambda n: -_score(served[n]))
    ranks = {number: rank for rank, number in enumerate(by_score)}
    # Items mostly come in the expected order, so each finds its match at the front.
    required, optional = list(expected["required"]), list(expected["optional"])
    strays = []
    for number, item in enumerate(served):
        if not (_take(required, item, ranks[number]) or _take(optional, item, ranks[number])):
            strays.append(number)
        if len(strays) > expected["spare"]:
            break
    if not required and len(strays) <= expected["spare"]:
        return None
    for number in strays:
        if said := _one_wrong_field(served[number], ranks[number], required):
            return said[0]
    said = [f"has {_shown(value for _, value in served[number])}" for number in strays[-1:]]
    for right in required:
        if not strays or not any(_matches(served[n], rank, right) for n, rank in ranks.items()):
            said.append(f"lacks {_shown(v[0] for field, v in right.items() if field != 'rank')}")
            break
    return " and ".join(said)


def _take(rights: list[Fields], item: Item, rank: int) -> bool:
    """Remove the first of the right items that this one matches, and say whether there was one."""
    at = next((n for n, right in enumerate(rights) if _matches(item, rank, right)), None)
    if at is not None:
        del rights[at]
    return at is not None


def _one_wrong_field(item: Item, rank: int, rights: Sequence[Fields]) -> list[str]:
    """Describe each right item from which this one differs in only one field."""
    has = f"has {_shown(value for _, value in item)}"
    return [
        f"{has}, whose {field} should be {_middle(right[field]):.80}"
        for right in rights
        for field in _KEYS
        if field in right and _matches(item, rank, right, skip=field)
    ]


def _middle(right: Sequence[Any]) -> str:
    return f"{sum(right) / len(right):.4g}" if isinstance(right[0], float) else str(right[0])


def _score(item: Item) -> Any:
    return next((v for field, v in item if field == "score" and isinstance(v, Decimal | int)), 0)


def _shown(values: Iterator[Any]) -> str:
    shown = (f"{v:.4g}" if isinstance(v, float | Decimal) else str(v) for v in values)
    return f"({', '.join(shown):.80})"


def _matches(item: Item, rank: int, right: Fields, skip: str = "") -> bool:
    found = {skip}
    for field, value in item:
        # A value under a key that we do not know counts if it is right, and is ignored if not.
        unseen = (name for name in right if name not in found)
        names = [field] if field and field in right else unseen
        fitting = [name for name in names if name != "rank" and _fits(value, name, right[name])]
        # Some say 'entity' for the words, and others for their label.
        if not fitting and field == "label" and "text" in right:
            fitting = ["text"] if _fits(value, "text", right["text"]) else []
        if not fitting and field in right and field != skip:
            return False
        found.update(fitting[:1])
    is_placed = "text" in found or {"start", "end"} <= found or "text" not in right
    is_placed = is_placed and right.keys() & BOX_FIELDS <= found
    return "label" in found and is_placed and _fits(rank, "rank", right.get("rank", (rank, rank)))


def _fits(value: Any, field: str, right: Sequence[Any]) -> bool:
    if isinstance(value, str) and field == "text":
        # Tokenizers lose the case and the spacing of words.
        return _letters(value) in map(_letters, right)
    if isinstance(right[0], str) or not isinstance(value, int | Decimal):
        return bool(value in right)
    # A score may have been rounded for printing.
    places = -int(value.as_tuple().exponent) if isinstance(value, Decimal) else 0
    slack = 0.5 * 10.0 ** -max(places, 2)
    return bool(min(right) - slack <= float(value) <= max(right) + slack)


def _letters(text: str) -> str:
    return _MARKS.sub("", text).lower()
