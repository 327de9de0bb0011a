"""Name a model's classes, and look up the names or numbers by which data refers to them."""

import re
from dataclasses import dataclass
from typing import Any

from tritonproof.core.names import plain_name
from tritonproof.data.records import Record
from tritonproof.errors import did_you_mean
from tritonproof.tensors import Array

_SHORTEST_ABBREVIATION = 3


@dataclass(frozen=True)
class Ranking:
    """This is a classifier's prediction: the chosen classes, the best five and the top score."""

    text: str
    chosen: frozenset[int]
    best: tuple[int, ...]
    top_score: float

    def __str__(self) -> str:
        return self.text


class Labels:
    """This holds a model's class names in order, and finds a class by any of its spellings."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._numbers: dict[str, set[int]] = {}
        for number, name in enumerate(names):
            # ImageNet's names list their synonyms, and a few synonyms name two classes.
            for spelling in (name, *name.split(",")):
                self._numbers.setdefault(plain_name(spelling), set()).add(number)

    @classmethod
    def of(cls, config: Any) -> "Labels":
        """Return the classes in the `id2label` of a transformers config."""
        return cls([str(config.id2label[number]) for number in range(config.num_labels)])

    def knows(self, name: str) -> bool:
        """Say whether some class has this name, whatever its case and separators."""
        return plain_name(name) in self._numbers

    def named(self, name: str) -> set[int]:
        """Return the classes that have this name or synonym, whatever its case and separators."""
        return set(self._numbers.get(plain_name(name), ()))

    def abbreviated(self, name: str) -> set[int]:
        """Return the classes with a name that starts with this one, or that this one extends."""
        plain = plain_name(name)
        return {
            number
            for spelling, numbers in self._numbers.items()
            if min(len(plain), len(spelling)) >= _SHORTEST_ABBREVIATION
            and (spelling.startswith(plain) or plain.startswith(spelling))
            for number in numbers
        }

    def number(self, value: object, record: Record, column: str) -> int | None:
        """Return the class that a record's label means, or None for -1, which means no label."""
        text = re.sub(r"^(-?\d+)[.,]0*$", r"\1", str(value).strip())
        own_names = record.class_names.get(column, [])
        if own_names and all(map(self.knows, own_names)) and text.isdecimal():
            # The data set numbers its classes in an order of its own.
            text = own_names[int(text)]
        matches = self._numbers.get(plain_name(text), set()) if text[:1] != "-" else set()
        if len(matches) == 1:
            return min(matches)
        if text == "-1":
            return None
        # Where the names are numbers of their own, such as 1 to 5, a number can only be a name.
        by_number = all(not name.isdecimal() or name == str(n) for n, name in enumerate(self.names))
        if by_number and not matches and text.isdecimal() and int(text) < len(self.names):
            return int(text)
        hints = [did_you_mean(text, self.names)] if len(self.names) <= 30 and not matches else []
        if by_number:
            hints.append(f"Numbers from 0 to {len(self.names) - 1} serve too.")
        problem = (
            f"the label {text!r:.60} is {'more than one' if matches else 'none'} of the model's."
        )
        raise record.mistake(" ".join([problem, *hints]))

    def ranking(self, logits: Array, several: bool = False) -> Ranking:
        """Rank the classes by one row of logits. With `several`, choose each positive one."""
        order = (-logits.astype(float)).argsort(kind="stable").tolist()
        chosen = sorted(n for n in order if logits[n] > 0) if several else order[:1]
        text = ", ".join(self.names[number] for number in chosen)
        return Ranking(text, frozenset(chosen), tuple(order[:5]), float(logits[order[0]]))
