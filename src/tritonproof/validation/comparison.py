"""How an answer compares with the reference's, in terms that every kind of model shares."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from tritonproof.core.check_names import CheckName
from tritonproof.core.generation import shared_start
from tritonproof.core.results import CheckResult, Diagnosis
from tritonproof.core.rounds import Round
from tritonproof.errors import RequestFailed
from tritonproof.tasks.codec import BatchTraits
from tritonproof.tasks.finishing.items import UnknownField
from tritonproof.validation.tolerances import Tolerances

_MOST_SHOWN = 240
_MOST_STACK = 2000
_QUOTED = 60
_BOILERPLATE = re.compile(
    r"Failed to process the request\(s\) for model (instance )?'[^']*', message: "
)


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
class Cause:
    """What the failures that are one finding have in common."""

    kind: Literal["values", "shape", "error"] = "values"
    # The output whose shape is wrong, or an error's words without what varies in them.
    key: str = ""
    traceback: str | None = field(default=None, compare=False)

    @classmethod
    def of_error(cls, error: RequestFailed) -> "Cause":
        """Return the cause that this error shares with its like."""
        headline, stack = _parts_of(error)
        words = re.sub(r"""\d+|'[^']*'|"[^"]*"|\[[^]]*]|\([^)]*\)""", "", headline)
        return cls("error", " ".join(words.split())[:_MOST_SHOWN], stack)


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
    cause: Cause = Cause()
    # True if the served text is wrong whenever it comes again, whatever its logprobs are.
    is_wrong_text: bool = False

    @classmethod
    def fault(cls, part: str, message: str, cause: Cause | None = None) -> "Difference":
        """Return a difference that no tolerance excuses."""
        return cls(part, message, math.inf, cause=cause or Cause())

    @property
    def ratio(self) -> float:
        return share(self.error, self.allowed)

    @property
    def passed(self) -> bool:
        return self.ratio <= 1


def describe_failure(error: RequestFailed) -> str:
    """Return the message for a request that the deployment answered with an error."""
    return f"the request failed ({_parts_of(error)[0][:_MOST_SHOWN]})"


def _parts_of(error: RequestFailed) -> tuple[str, str | None]:
    """Return what a server's error says, and the stack that came with it."""
    text = _BOILERPLATE.sub("", str(error)).strip()
    if "Traceback (most recent call last)" in text:
        return " ".join(text.splitlines()[-1].split()), text[-_MOST_STACK:]
    headline, _, stack = text.partition("\n\nAt:\n")
    return " ".join(headline.split()), stack[:_MOST_STACK] or None


def contrast(served: str, own: str) -> str:
    """Quote two texts that differ, from just before the first place at which they do."""
    same = shared_start(served, own)
    if max(len(served), len(own)) <= _QUOTED or same <= _QUOTED // 2:
        return f"is {served[:_QUOTED]!r}, not {own[:_QUOTED]!r}"
    shown = slice(same - _QUOTED // 4, same + _QUOTED // 2)
    return f"differs from character {same + 1:,}: …{served[shown]!r}, not …{own[shown]!r}"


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
    # Whether the reference found nothing, such as no box. Agreeing on that proves little.
    is_blank: bool = False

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

    def fails_by(self, cause: Cause) -> bool:
        """Say whether it fails, and for that reason."""
        return not self.passed and self.worst.cause == cause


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
