"""What an edit is, and what makes them for one kind of input."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tritonproof.core.constants import Constant
from tritonproof.tensors import Arrays

# A size that is measured in a unit of this rank gets one probe.
_RARE = 2

# The tensors of one batch, or a request for generated text.
Request = Any
# Gives the reference's answer to a request, or None if it refuses it.
Ask = Callable[[Arrays], Arrays | None]


@dataclass(frozen=True)
class Edit:
    """One change to a request."""

    # It completes "Only with ...".
    phrase: str
    # Gives the changed request, or None where the limits rule that out.
    apply: Callable[[Request], Request | None]
    # Among the edits for one constant, those of a lower rank are likelier to show a fault.
    rank: int = 0
    # True if nothing shows that the deployment must take the result.
    optional: bool = False
    # Whether the result is too costly to send on a guess, or to a server that may be production.
    is_large: bool = False
    # What `limits.exclude` calls the result.
    kind: str | None = None
    # For a change of size: what is measured, and how much of it there is.
    measure: "Measure | None" = None
    size: int = 0


@dataclass(frozen=True)
class Measure:
    """One way in which a request has a size."""

    # In the plural, such as "characters".
    unit: str
    resize: Callable[[int, Request], Request | None]
    least: int
    # Past this size a request is large, and past `most` none is made.
    usual: int
    most: int
    rank: int = 0
    optional: bool = False

    def at(self, size: int, rank: int = 0) -> Edit:
        """Return the edit that gives a request this size."""
        return Edit(
            f"{size:,} {self.unit}",
            partial(self.resize, size),
            self.rank + rank,
            self.optional,
            is_large=size > self.usual,
            measure=self,
            size=size,
        )

    def around(self, size: float, rank: int = 0) -> Iterator[Edit]:
        """Yield the edits on both sides of a size. A cut may show only well past it."""
        if not self.least - 1 <= size <= self.most or size != int(size):
            return
        size = int(size)
        ceiling = self.usual if size < self.usual else self.most
        well_past = min(size + size // 4 + 2, ceiling)
        edges = (size - 1, size, size + 1) if self.rank < _RARE else ()
        ranks = dict.fromkeys(edges, 1) | {well_past: 0}
        for each, own in ranks.items():
            if self.least <= each <= self.most:
                yield self.at(each, rank + own)


class Editor:
    """Makes the edits of one input. A subclass writes those that its kind of input has."""

    def measures(self) -> Sequence[Measure]:
        """Return the ways in which this input has a size."""
        return ()

    def for_constant(self, constant: Constant) -> Iterator[Edit]:
        """Yield the edits that put a constant wherever it could matter."""
        if isinstance(constant.value, str):
            yield from self.for_text(constant.value)
            return
        if constant.use != "value":
            yield from self.for_size(constant.value)
        if constant.use != "size":
            yield from self.for_value(constant.value)

    def for_size(self, size: float) -> Iterator[Edit]:
        """Yield the edits that try a number as a size."""
        for measure in self.measures():
            yield from measure.around(size)

    def for_value(self, value: float) -> Iterator[Edit]:
        """Yield the edits that try a number as a value or an id. None has the rank 0."""
        yield from ()

    def for_text(self, text: str) -> Iterator[Edit]:
        """Yield the edits that try a string."""
        yield from ()

    def absences(self) -> Iterator[Edit]:
        """Yield the edits that give what samples lack: gaps, new categories, or nothing to find."""
        yield from ()

    def variations(self) -> Iterator[Edit]:
        """Yield a new draw of the edits that make another example from one of the user's."""
        yield from ()


@dataclass(frozen=True)
class SizeEditor(Editor):
    """Changes nothing but sizes."""

    sizes: Sequence[Measure]

    def measures(self) -> Sequence[Measure]:
        return self.sizes
