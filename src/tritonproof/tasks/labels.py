"""A model's classes, and the names or numbers by which data refers to them."""

import re
from dataclasses import dataclass
from typing import Any

from tritonproof.data.records import Record, plain_name
from tritonproof.errors import did_you_mean
from tritonproof.tensors import Array


@dataclass(frozen=True)
class Ranking:
    """A prediction: the chosen classes, and the best few with the top score."""

    text: str
    chosen: frozenset[int]
    best: tuple[int, ...]
    top_score: float

    def __str__(self) -> str:
        return self.text


class Labels:
    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._numbers: dict[str, set[int]] = {}
        for number, name in enumerate(names):
            # ImageNet's names list their synonyms, and a few synonyms name two classes.
            for spelling in (name, *name.split(",")):
                self._numbers.setdefault(plain_name(spelling), set()).add(number)

    @classmethod
    def of(cls, config: Any) -> "Labels":
        return cls([str(config.id2label[number]) for number in range(config.num_labels)])

    def knows(self, name: str) -> bool:
        return plain_name(name) in self._numbers

    def number(self, value: object, record: Record, column: str) -> int | None:
        """None for -1, which data sets use for "no label"."""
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
        hints += [f"Numbers from 0 to {len(self.names) - 1} serve too."] * by_number
        problem = (
            f"the label {text!r:.60} is {'more than one' if matches else 'none'} of the model's."
        )
        raise record.mistake(" ".join([problem, *hints]))

    def ranking(self, logits: Array, several: bool = False) -> Ranking:
        order = (-logits.astype(float)).argsort(kind="stable").tolist()
        chosen = sorted(n for n in order if logits[n] > 0) if several else order[:1]
        text = ", ".join(self.names[number] for number in chosen)
        return Ranking(text, frozenset(chosen), tuple(order[:5]), float(logits[order[0]]))
