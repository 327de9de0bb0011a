"""How an answer compares with the reference's, in terms that every kind of model shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tritonproof.core.check_names import CheckName
from tritonproof.core.results import CheckResult, Diagnosis
from tritonproof.core.rounds import Round
from tritonproof.errors import RequestFailed
from tritonproof.tasks.codec import BatchTraits
from tritonproof.tasks.finishing.items import UnknownField
from tritonproof.validation.tolerances import Tolerances


class ReferenceFailed(Exception):
    """The side that sets the expectation could not run. That is a finding, and not an error."""

    def result(self) -> CheckResult:
        """Return the failed check that this amounts to."""
        reason = (
            "Nothing can be proved against it. Check that it takes these inputs, "
            "that its weights are finite, and that it is in eval()."
        )
        detail = f"the reference is unsound: {self}"
        return CheckResult(
            CheckName.REFERENCE, "fail", detail, 1, diagnosis=Diagnosis("reference", reason)
        )


def share(error: float, allowed: float) -> float:
    """Return an error as a share of its tolerance. Above 1 is a failure."""
    if math.isnan(error):
        return math.inf
    return error / allowed if allowed else (math.inf if error else 0.0)


@dataclass(frozen=True)
class Difference:
    """How far one part of an answer, such as an output tensor, is from the reference's."""

    part: str
    message: str = ""
    error: float = 0.0
    allowed: float = 0.0
    # Whether a generated text leaves the reference's here, where two tokens score nearly alike.
    near_tie: bool = False
    # True for a match that proves nothing alone, such as a prompt that was tokenised rightly.
    supporting: bool = False
    # The size of the expected value, and where its tolerance came from.
    magnitude: float = 0.0
    reason: str | None = None
    # How many times the usual tolerance was allowed, because this input magnifies rounding.
    widened: float = 1.0
    # Whether a few positions were left out, at which the reference itself is unstable.
    undefined: bool = False

    @classmethod
    def fault(cls, part: str, message: str) -> "Difference":
        """Return a difference that no tolerance excuses."""
        return cls(part, message, math.inf)

    @property
    def ratio(self) -> float:
        return share(self.error, self.allowed)

    @property
    def passed(self) -> bool:
        return self.ratio <= 1


def describe_failure(error: RequestFailed) -> str:
    """Return the message for a request that the deployment answered with an error."""
    return f"the request failed ({' '.join(str(error).split()):.240})"


@dataclass(frozen=True)
class Comparison:
    """One answer of the deployment, held against the reference."""

    request: Any
    # None where the deployment gave nothing usable.
    answer: Any
    traits: BatchTraits
    # Of two that fail, the earlier explains the later.
    differences: tuple[Difference, ...]
    # Says how the answer was judged, where that was weaker than equality within rounding.
    caveat: str | None = None
    # True if the answer differs in a way that only the quality of many such answers can judge.
    needs_quality: bool = False
    # How many rows were left out, because honest references disagree on them.
    undefined_rows: int = 0
    # The values in JSON under keys that we do not know, each with its output.
    unknown_fields: tuple[tuple[str, UnknownField], ...] = ()

    @property
    def is_empty(self) -> bool:
        """Whether the answer held nothing that could be compared."""
        return all(each.supporting for each in self.differences)

    @property
    def worst(self) -> Difference:
        """The first difference that fails, or else the one that is nearest to failing."""
        failed = (each for each in self.differences if not each.passed)
        nearest = max(self.differences, key=lambda each: each.ratio, default=Difference(""))
        return next(failed, nearest)

    @property
    def passed(self) -> bool:
        return self.worst.passed


class Comparator(Protocol):
    """Holds answers to the reference. What it finds never depends on what it saw before."""

    tolerances: Tolerances

    def prepared(self, requests: Sequence[Any]) -> "Comparator":
        """Run the reference on these requests now, and return a comparator that has the results.

        The reference and the server slow each other down when they take turns.
        """

    def accepts(self, request: Any) -> bool:
        """Say whether the reference takes this request. A probe that it refuses is dropped."""
        return True

    def compare(self, round: Round, outcomes: Sequence[Any]) -> list[Comparison]:
        """Compare what came back for each request of the round."""
