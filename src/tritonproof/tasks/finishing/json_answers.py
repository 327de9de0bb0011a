"""Take an answer in JSON apart into lists of items, and the values that belong to none."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

# The keys, from the outside in. An item's place in its list is no part of this.
Path = tuple[str, ...]

_KEYS = {
    "label": ("label", "entity_group", "entity", "type", "tag", "class", "entity_type", "category"),
    "text": ("word", "text", "span", "mention", "value"),
    "start": ("start", "begin", "start_char", "char_start", "start_offset", "start_pos"),
    "end": ("end", "stop", "end_char", "char_end", "end_offset", "end_pos"),
    "score": ("score", "confidence", "conf", "probability", "prob", "proba"),
    "logit": ("logit",),
    "xmin": ("xmin", "x_min", "x1", "left"),
    "ymin": ("ymin", "y_min", "y1", "top"),
    "xmax": ("xmax", "x_max", "x2", "right"),
    "ymax": ("ymax", "y_max", "y2", "bottom"),
}
FIELDS = tuple(_KEYS)
_FIELD_OF_KEY = {key: name for name, keys in _KEYS.items() for key in keys}
# A key that holds one such value for each item.
_FIELD_OF_PLURAL = {f"{key}s": name for key, name in _FIELD_OF_KEY.items()} | {
    "classes": "label",
    "categories": "label",
    "probabilities": "score",
}
_MAX_DEPTH = 16


@dataclass(frozen=True)
class Value:
    """A number, text, truth value or null, with the field that its key names if we know that."""

    path: Path
    field: str | None
    value: Any


Item = list[Value]


@dataclass(frozen=True)
class ItemList:
    """Items that stand together, as the whole of an answer would."""

    path: Path
    items: list[Item]
    # Whether it is one object by itself, which beside a list need only be the best of them.
    is_lone: bool = False
    # For a score of each class: whether its key or its place says that it is one.
    is_named_table: bool | None = None


@dataclass
class JsonAnswer:
    """All that an answer holds."""

    # The model's classes, which may stand as keys.
    classes: Sequence[str]
    lists: list[ItemList] = field(default_factory=list)
    others: list[Value] = field(default_factory=list)

    @classmethod
    def read(cls, text: str, classes: Sequence[str] = ()) -> "JsonAnswer | None":
        """Return the answer, or None if the text is no list or object in JSON."""
        answer = cls(classes)
        with suppress(ValueError, RecursionError):
            value = json.loads(text, parse_float=Decimal)
            if _nests(value):
                answer._add(value, ())
                return answer
        return None

    def _add(self, value: Any, path: Path) -> None:
        if len(path) > _MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        if self._add_table(value, path):
            return
        if isinstance(value, dict):
            self._add_object(value, path)
        elif len(value) == 1 and self._is_whole_answer(value[0]):
            # This is the list for a batch of one.
            self._add(value[0], path)
        elif all(map(_nests, value)) or all(isinstance(each, str) for each in value):
            self.lists.append(ItemList(path, [list(self._values(each, path)) for each in value]))
        elif path:
            self.others += self._values(value, path)
        else:
            self.lists.append(ItemList(path, [list(self._values(value, path))], is_lone=True))

    def _is_whole_answer(self, value: Any) -> bool:
        if isinstance(value, list):
            is_pair = any(isinstance(each, str) for each in value) and any(map(_is_number, value))
            return not is_pair
        return isinstance(value, dict) and "label" not in map(_field_of, value)

    def _add_object(self, value: dict[str, Any], path: Path) -> None:
        value = self._without_columns(value, path)
        own: Item = []
        is_item = "label" in map(_field_of, value)
        for key, inner in value.items():
            if _nests(inner) and (not is_item or _holds_items(inner)):
                self._add(inner, (*path, key))
            else:
                own += self._values(inner, (*path, key), _field_of(key))
        names_class = any(
            isinstance(each.value, str) and each.value in self.classes for each in own
        )
        if is_item or names_class or (own and not self.lists):
            self.lists.append(ItemList(path, [own], is_lone=True))
        else:
            self.others += own

    def _without_columns(self, value: dict[str, Any], path: Path) -> dict[str, Any]:
        """Make items of a list of labels and the lists as long beside it, and return the rest."""
        lists = {key: each for key, each in value.items() if isinstance(each, list)}
        labels = next((lists[key] for key in lists if _field_of(key, True) == "label"), None)
        if labels is None or any(map(_nests, labels)):
            return value
        columns = [key for key in lists if len(lists[key]) == len(labels)]
        # Beside a few chosen labels, a list as long as all the classes is in their order.
        is_all = len(labels) == len(self.classes)
        if is_all and not any(_field_of(key, True) == "score" for key in columns):
            columns = [key for key in columns if lists[key] is labels]
        items = [
            [
                v
                for key in columns
                for v in self._values(lists[key][n], (*path, key), _field_of(key, True))
            ]
            for n in range(len(labels))
        ]
        self.lists.append(ItemList(path, items))
        return {key: each for key, each in value.items() if key not in columns}

    def _add_table(self, value: Any, path: Path) -> bool:
        """Add a number for each class, by its name or in their order, if that is what this is."""
        if isinstance(value, dict):
            pairs = list(value.items())
            is_table = bool(self.classes) and set(value) <= set(self.classes)
        else:
            pairs = list(zip(self.classes, value, strict=False))
            is_table = 0 < len(value) == len(self.classes)
        if not (is_table and all(_is_number(number) for _, number in pairs)):
            return False
        # People call logits scores too.
        kind = _field_of(path[-1], True) if path and path[-1] != "scores" else None
        items = [[Value(path, "label", name), Value(path, kind, number)] for name, number in pairs]
        is_named = isinstance(value, dict) or not path or bool(_field_of(path[-1], True))
        self.lists.append(ItemList(path, items, is_named_table=is_named))
        return True

    def _values(self, value: Any, path: Path, kind: str | None = None) -> Iterator[Value]:
        if not _nests(value):
            yield Value(path, kind, value)
        elif len(path) > _MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        elif value and self._add_table(value, path):
            return
        elif isinstance(value, dict):
            for key, inner in value.items():
                yield from self._values(inner, (*path, key), _field_of(key))
        else:
            for number, inner in enumerate(value):
                yield from self._values(inner, (*path, str(number)))


def parse_items(text: str, classes: Sequence[str] = ()) -> list[Item] | None:
    """Return the items of an answer's longest list, or None if the text is no JSON."""
    answer = JsonAnswer.read(text, classes)
    if answer is None:
        return None
    return max((each.items for each in answer.lists), key=len, default=[])


def split_by_row(text: str, rows: int) -> list[str] | None:
    """Take apart one answer that lists a whole batch's, or return None if this is none."""
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        return None

    def is_by_row(value: object) -> bool:
        return isinstance(value, list) and len(value) == rows

    if is_by_row(whole):
        return [json.dumps([each]) for each in whole]
    if not (isinstance(whole, dict) and any(map(is_by_row, whole.values()))):
        return None
    return [
        json.dumps({key: [each[row]] if is_by_row(each) else each for key, each in whole.items()})
        for row in range(rows)
    ]


def score_of(item: Item, default: float = 0) -> Any:
    """Return an item's score: the number under such a key, or else its only fraction."""
    named = [each.value for each in item if each.field in ("score", "logit")]
    unnamed = [
        each.value for each in item if each.field is None and isinstance(each.value, Decimal)
    ]
    return next(filter(_is_number, named or (unnamed if len(unnamed) == 1 else [])), default)


def answer_in(text: str) -> str:
    """Return a served answer, which may come inside an object in JSON."""
    with suppress(ValueError, RecursionError, KeyError, TypeError):
        return str(json.loads(text)["answer"])
    return text


def keys_beside_answer(text: str) -> list[str]:
    """Return the other keys of an object that holds an answer."""
    return [] if answer_in(text) == text else [key for key in json.loads(text) if key != "answer"]


def _field_of(key: str, may_be_plural: bool = False) -> str | None:
    known = _FIELD_OF_KEY | _FIELD_OF_PLURAL if may_be_plural else _FIELD_OF_KEY
    return known.get(key.lower())


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)


def _holds_items(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def _is_number(value: object) -> bool:
    return isinstance(value, int | Decimal) and not isinstance(value, bool)
