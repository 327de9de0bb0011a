"""The numbers and strings that are written in a deployment, where a fault's trigger often is."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

Value = int | float | str
Use = Literal["size", "value", "any"]

# A cut shows only once enough is lost, so the shortest input to fail is a little past it.
_NEAR = 1.02


class Rank(IntEnum):
    """How likely a constant is to change what is done with an input. The likeliest is first."""

    # An input is compared with it, cut at it or searched for it.
    DECIDING = 0
    # It is a setting, or one of a long list.
    LISTED = 1
    OTHER = 2


@dataclass(frozen=True)
class Constant:
    """One number or string, and where it is written."""

    value: Value
    file: str
    line: int | None
    rank: Rank
    # What a number is held against, if that can be told.
    use: Use = "any"

    @property
    def shown(self) -> str:
        return repr(self.value) if isinstance(self.value, str) else shown_number(self.value)

    @property
    def origin(self) -> str:
        """A sentence that says where it is written."""
        line = f", line {self.line}" if self.line else ""
        return f"{self.shown} is in {self.file}{line}."


def shown_number(number: float) -> str:
    """Return a number as a report shows it."""
    return f"{int(number):,}" if number == int(number) else f"{number:.6g}"


def bound_near(size: int, constants: Iterable[Constant]) -> Constant | None:
    """Return the constant that explains why inputs up to this size are right, if one does."""
    fitting = (
        each
        for each in constants
        if isinstance(each.value, int)
        and each.rank < Rank.OTHER
        and each.use != "value"
        and 8 < each.value <= size <= each.value * _NEAR
    )
    return max(fitting, key=lambda each: (each.value, -each.rank), default=None)
