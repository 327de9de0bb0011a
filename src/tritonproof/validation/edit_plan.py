"""Which edits of plain requests a run sends, and in what order. Nothing here sends any."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tritonproof.core.constants import Constant, Rank
from tritonproof.core.rounds import Round
from tritonproof.core.standard import FULL_LOAD, Standard
from tritonproof.tasks.edits.base import Edit, Editor, Request

_MOST_CONSTANTS = 2000
# How many times the editors are asked for variations.
_VARIATION_DRAWS = 4


@dataclass(frozen=True)
class Edited:
    """A probe, with the plain request and the edits that it was made from."""

    request: Request
    plain: Request
    edits: tuple[Edit, ...]
    # What each edit is aimed at, where that is a constant.
    constants: tuple[Constant, ...] = ()

    @property
    def phrase(self) -> str:
        return " and ".join(dict.fromkeys(edit.phrase for edit in self.edits))

    @property
    def round(self) -> Round:
        return Round([self.request], optional=any(e.optional for e in self.edits), is_guess=True)

    def then(self, edit: Edit, constant: Constant | None = None) -> "Edited | None":
        """Return this probe with one more edit, or None if the limits rule that out."""
        request = edit.apply(self.request)
        if request is None:
            return None
        constants = (*self.constants, constant) if constant else self.constants
        return Edited(request, self.plain, (*self.edits, edit), constants)


# An edit, and the constant that it is aimed at.
Aimed = tuple[Edit, Constant | None]


@dataclass(frozen=True)
class EditPlan:
    """The editors of one deployment's inputs, and what they are applied to."""

    editors: Sequence[Editor]
    # Requests of one example each, in which the reference finds something.
    plain: Sequence[Request]
    constants: Sequence[Constant]
    standard: Standard
    # How many edits for constants are sent unless the user asks to explore.
    most_edits: int = 640

    @cached_property
    def for_constants(self) -> list[Aimed]:
        """Every distinct edit that tries a constant, with the likeliest to show a fault first."""
        ranked = sorted(self.constants, key=lambda each: each.rank)
        distinct: dict[object, Constant] = {}
        for constant in ranked:
            if constant.rank < Rank.OTHER or (constant.value, "size") not in distinct:
                distinct.setdefault((constant.value, constant.use), constant)
        aimed = [
            (edit, constant)
            for constant in list(distinct.values())[:_MOST_CONSTANTS]
            for edit in self.edits_for(constant)
        ]
        aimed.sort(key=lambda pair: pair[0].rank + pair[1].rank)
        # Two constants may lead to one size or value, which the first then tries for both.
        owners: dict[str, Constant] = {}
        return [(e, c) for e, c in aimed if owners.setdefault(e.phrase, c) is c]

    @property
    def first_constants(self) -> list[Aimed]:
        """Those that a run sends without being asked to explore."""
        return self.for_constants[: self.most_edits]

    def edits_for(self, constant: Constant) -> Iterator[Edit]:
        """Yield the edits that a constant is worth."""
        for edit in (each for editor in self.editors for each in editor.for_constant(constant)):
            is_worth_it = constant.rank < Rank.OTHER or not (edit.rank or edit.is_large)
            if is_worth_it and self.allows(edit):
                yield edit

    @cached_property
    def absences(self) -> list[Aimed]:
        """The edits that give what samples lack."""
        edits = (each for editor in self.editors for each in editor.absences())
        return [(edit, None) for edit in edits if self.allows(edit)]

    @cached_property
    def first_variations(self) -> list[Aimed]:
        """The variations that a run sends unless they say too little."""
        return self.variations()

    def unaimed(self, random: np.random.Generator) -> list[Aimed]:
        """Return a new draw of edits that no constant suggests: any size, and any variation."""
        edits = [each for editor in self.editors for each in editor.variations()]
        for measure in (each for editor in self.editors for each in editor.measures()):
            bounds = np.log([max(measure.least, 1), max(min(measure.usual, measure.most), 1)])
            if bounds[0] <= bounds[1]:
                edits.append(measure.at(round(np.exp(random.uniform(*bounds)))))
        return [(edit, None) for edit in edits if self.allows(edit)]

    def variations(self) -> list[Aimed]:
        """Return a new draw of the edits that vary the user's examples."""
        draws = (editor.variations() for _ in range(_VARIATION_DRAWS) for editor in self.editors)
        # A size is the same in every draw.
        edits = {e.phrase if e.measure else e: e for draw in draws for e in draw}
        return [(edit, None) for edit in edits.values() if self.allows(edit)]

    def allows(self, edit: Edit) -> bool:
        """Say whether the user's limits, and those of a server that may be production, do."""
        is_gentle = self.standard.load.tokens < FULL_LOAD.tokens
        is_excluded = edit.kind in self.standard.limits.get("exclude", ())
        return not (is_excluded or (edit.is_large and is_gentle))

    def applied(self, aimed: Aimed, number: int) -> Edited | None:
        """Apply a check's edit of that number. The plain requests take turns."""
        plain = self.plain[number % len(self.plain)]
        return Edited(plain, plain, ()).then(*aimed)

    def requests(self) -> Iterator[Request]:
        """Yield what the checks send at first, for a reference that must run ahead."""
        for edits in (self.first_constants, self.absences, self.first_variations):
            for number, aimed in enumerate(edits):
                if probe := self.applied(aimed, number):
                    yield probe.request
