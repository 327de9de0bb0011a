"""Hold an answer in JSON to a set of right items, such as entities. Its order and keys are free.

A value under a key that we do not know is compared if it is one of the item's fields. If it is
none, that is no fault, but the run must account for it.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from tritonproof.tasks.finishing.json_answers import (
    FIELDS,
    Item,
    ItemList,
    JsonAnswer,
    Value,
    score_of,
)

# Each field is a list of its right spellings, or the least and the greatest right number.
Fields = Mapping[str, Sequence[Any]]
# Among an item's fields, this lists those that it cannot go without.
NEEDS = "needs"
BOX_FIELDS = ("xmin", "ymin", "xmax", "ymax")
# White space, and the marks by which tokenizers show where words start.
_MARKS = re.compile(r"##|[\s\u0120\u2581]")


@dataclass(frozen=True)
class UnknownField:
    """A value under a key that we do not know."""

    # Its keys, each after a full stop.
    path: str
    value: str
    # Whether it equals something that the reference gives.
    is_explained: bool

    @classmethod
    def of(cls, given: Value, is_explained: bool) -> "UnknownField":
        """Describe one of an answer's values."""
        return cls("".join(f".{key}" for key in given.path), f"{given.value!s:.40}", is_explained)


@dataclass(frozen=True)
class ItemsVerdict:
    """How an answer differs from the right ones, and what it holds besides."""

    problem: str | None = None
    unknown: tuple[UnknownField, ...] = ()


def expected_items(
    required: Sequence[Fields],
    optional: Sequence[Fields] = (),
    spare: int = 0,
    echo: Sequence[str] = (),
    classes: Sequence[str] = (),
    least: int = 0,
) -> str:
    """Describe the right answers: with at least `least` items, and up to `spare` that match none.

    `echo` has the request's texts, and `classes` the names that may stand as keys.
    """
    items = {"required": required, "optional": optional, "spare": spare, "least": least}
    return json.dumps(items | {"echo": echo, "classes": classes})


def judge_items(text: str, expected: Mapping[str, Any]) -> ItemsVerdict:
    """Compare a served answer with what `expected_items` described."""
    answer = JsonAnswer.read(text, expected.get("classes", ()))
    if answer is None:
        return ItemsVerdict(f"is {text!r:.60}, which is no list in JSON")
    lists = answer.lists or [ItemList((), [])]
    verdicts = [_judge_list(each, expected, is_alone=len(lists) == 1) for each in lists]
    claims = [_claims_to_answer(each) for each in lists]
    if not any(claims):
        # Under keys that we do not know, the list that fits best is the answer.
        ranked = sorted(
            range(len(lists)), key=lambda n: (not lists[n].items, bool(verdicts[n].problem))
        )
        claims[ranked[0]] = True

    counts = [len(each.items) for each in lists]
    unknown = [
        UnknownField.of(each, each.value in expected.get("echo", ()) or _is_count(each, counts))
        for each in answer.others
    ]
    for listed, verdict, is_claimed in zip(lists, verdicts, claims, strict=True):
        if verdict.problem and is_claimed:
            return verdict
        if is_claimed:
            unknown += verdict.unknown
        else:
            whole = Value(
                listed.path, None, [each.value for item in listed.items[:3] for each in item]
            )
            is_explained = not verdict.problem and all(
                each.is_explained for each in verdict.unknown
            )
            # An empty list under another key holds nothing to be wrong about.
            unknown += [UnknownField.of(whole, is_explained)] if listed.items else []
    return ItemsVerdict(None, tuple(unknown))


def _claims_to_answer(listed: ItemList) -> bool:
    """Say whether a list's own keys show that it is meant as the answer."""
    if listed.is_named_table is not None:
        return listed.is_named_table
    has_labels = any(each.field == "label" for item in listed.items for each in item)
    is_named = not listed.path or re.search("label|entit|detect|predict", listed.path[-1].lower())
    return has_labels or (bool(is_named) and not listed.is_lone)


def _is_count(given: Value, counts: Sequence[int]) -> bool:
    return type(given.value) is int and given.value in counts


def _judge_list(listed: ItemList, expected: Mapping[str, Any], is_alone: bool) -> ItemsVerdict:
    # With the best first, each item finds its match at the front.
    served = sorted(listed.items, key=score_of, reverse=True)
    required = list(expected["required"])
    optional = list(expected["optional"])
    is_table = listed.is_named_table is not None
    strays = []
    unknown: list[UnknownField] = []
    for rank, item in enumerate(served):
        # Rounded scores that are equal say nothing of their order.
        place = None if is_table and len(served) == len(expected.get("classes", ())) else rank
        for rights in (required, optional):
            at = next(
                (n for n, right in enumerate(rights) if _matches(item, place, right, is_table)),
                None,
            )
            if at is not None:
                unknown += _unknown_in(item, rights.pop(at), expected.get("echo", ()))
                break
        else:
            strays.append(rank)
        if len(strays) > expected["spare"]:
            break
    if listed.is_lone and not is_alone:
        required = []
    if len(served) < expected.get("least", 0):
        required = required or optional[:1]
    if not required and len(strays) <= expected["spare"]:
        return ItemsVerdict(None, tuple(unknown))
    return ItemsVerdict(_difference(served, strays, required, optional, is_table))


def _difference(
    served: Sequence[Item],
    strays: Sequence[int],
    lacking: Sequence[Fields],
    unused: Sequence[Fields],
    is_table: bool,
) -> str:
    for rank in strays:
        has = f"has {_shown(each.value for each in served[rank])}"
        place = None if is_table else rank
        for right in (*lacking, *unused):
            for name in (name for name in FIELDS if name in right):
                if _matches(served[rank], place, right, is_table, name) and (
                    right in lacking or name != "label"
                ):
                    return f"{has}, whose {name} should be {_middle(right[name]):.80}"
    said = [f"has {_shown(each.value for each in served[rank])}" for rank in strays[-1:]]
    for right in lacking:
        if not strays or not any(_matches(item, rank, right) for rank, item in enumerate(served)):
            names = (name for name in FIELDS if name in right and name != "logit")
            said.append(f"lacks {_shown(right[name][0] for name in names)}")
            break
    return " and ".join(said)


def _middle(right: Sequence[Any]) -> str:
    return f"{sum(right) / len(right):.4g}" if isinstance(right[0], float) else str(right[0])


def _shown(values: Iterable[Any]) -> str:
    shown = (f"{v:.4g}" if isinstance(v, float | Decimal) else str(v) for v in values)
    return f"({', '.join(shown):.80})"


def _matches(
    item: Item, rank: int | None, right: Fields, is_table: bool = False, skip: str = ""
) -> bool:
    found = {skip}
    for given in item:
        fitting = _fields_fitting(given, right, found)
        is_known = given.field in right or is_table
        if not fitting and is_known and (given.field or "score") != skip:
            return False
        found.update(fitting[:1])
    found |= {"score"} if "logit" in found else set()
    is_placed = "text" in found or {"start", "end"} <= found or "text" not in right
    needed = {"label", *right.get(NEEDS, ()), *(right.keys() & BOX_FIELDS)}
    is_ranked = rank is None or _fits(rank, "rank", right.get("rank", (rank, rank)))
    return is_placed and needed <= found and is_ranked


def _fields_fitting(given: Value, right: Fields, found: Collection[str] = ()) -> list[str]:
    """Return the fields of the right item that this value may be."""
    names = [name for name in right if name not in (*found, NEEDS, "rank")]
    if given.field in right:
        # Some say 'entity' for the words, and others for their label.
        names = [
            str(given.field),
            *(["text"] if given.field == "label" and "text" in right else []),
        ]
    return [name for name in names if _fits(given.value, name, right[name])]


def _unknown_in(item: Item, right: Fields, echo: Sequence[str]) -> list[UnknownField]:
    return [
        UnknownField.of(each, each.value in echo or bool(_fields_fitting(each, right)))
        for each in item
        if each.field not in right
    ]


def _fits(value: Any, field: str, right: Sequence[Any]) -> bool:
    if isinstance(value, str) and field == "text":
        # Tokenizers lose the case and the spacing of words.
        return _letters(value) in map(_letters, right)
    if isinstance(value, bool):
        return False
    if isinstance(right[0], str) or not isinstance(value, int | Decimal):
        return bool(value in right)
    # A score may have been rounded for printing.
    places = -int(value.as_tuple().exponent) if isinstance(value, Decimal) else 0
    slack = 0.5 * 10.0 ** -max(places, 2)
    return bool(min(right) - slack <= float(value) <= max(right) + slack)


def _letters(text: str) -> str:
    return _MARKS.sub("", text).lower()
