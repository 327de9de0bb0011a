"""A bounded record of every request of a run, and of how its answer compared."""

import copy
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tritonproof.core.check_names import CheckName
from tritonproof.core.results import CheckResult, Json, pass_if
from tritonproof.core.rounds import Round
from tritonproof.reports.wording import counted
from tritonproof.tasks.codec import BatchTraits
from tritonproof.tasks.finishing.items import UnknownField
from tritonproof.tensors import request_bytes
from tritonproof.validation.comparison import Cause, Comparison, Difference
from tritonproof.validation.edit_plan import Edited
from tritonproof.validation.tolerances import ToleranceCurve, Tolerances

_HISTORY_ROUNDS = 400
# Pictures and sounds would fill the memory long before that.
_HISTORY_BYTES = 32 << 20
_LEAST_HISTORY = 8
_MAX_REPORTED = 1500
_MAX_CAUSES = 5
_MAX_FIELDS = 256
_KEPT_VALUES = 8
# Past this many observations, only those of a new kind are kept.
_MAX_ALIKE = 8000
# Past this, an error is clearly no accident of rounding, and a smaller input matters more.
_CLEAR_RATIO = 4
# A check needs this share of its answers to hold something, or else this many.
_ENOUGH_SHARE = 0.25
_ENOUGH_ANSWERS = 8
# With this many failures of one cause, more of them add nothing to its diagnosis.
_ESTABLISHING_FAILURES = 8
_NEARLY_ALWAYS = 0.75


@dataclass(frozen=True)
class Tally:
    """How many answers were compared and how many failed. Tallies of chunks add up."""

    compared: int = 0
    failed: int = 0
    worst: Difference | None = None
    caveat: str | None = None
    needs_quality: bool = False
    # How many of the answers held nothing on either side.
    blank: int = 0

    @classmethod
    def of(cls, comparisons: Iterable[Comparison]) -> "Tally":
        """Count the comparisons in which something was compared."""
        useful = (each for each in comparisons if not each.is_empty)
        counts = (
            cls(
                1,
                int(not c.passed),
                c.worst,
                c.caveat,
                c.needs_quality,
                int(c.is_blank and c.passed),
            )
            for c in useful
        )
        return sum(counts, cls())

    def __add__(self, other: "Tally") -> "Tally":
        candidates = filter(None, (self.worst, other.worst))
        return Tally(
            self.compared + other.compared,
            self.failed + other.failed,
            max(candidates, key=lambda each: each.ratio, default=None),
            self.caveat or other.caveat,
            self.needs_quality or other.needs_quality,
            self.blank + other.blank,
        )

    def says_too_little(self, planned: int) -> bool:
        """Say whether too few answers held anything, for a check of that many requests."""
        enough = min(_ENOUGH_ANSWERS, math.ceil(planned * _ENOUGH_SHARE))
        return bool(self.blank) and not self.failed and self.compared - self.blank < enough

    def describe_failures(self, unit: str) -> str:
        """Return the worst difference, and how many of the answers failed."""
        assert self.worst
        return f"{self.worst.message} in {self.failed} of {counted(self.compared, unit)}"

    def result(self, name: str, about: str, unit: str, **figures: Any) -> CheckResult:
        """Return the result of the check that made these comparisons."""
        if not self.compared:
            return CheckResult(name, "skipped", about)
        about = f"{about}; {self.caveat}" if self.caveat else about
        passing = f"{counted(self.compared, unit)}: {about}"
        return CheckResult(
            name,
            pass_if(not self.failed),
            self.describe_failures(unit) if self.failed else passing,
            self.compared,
            figures={"requests": self.compared, "failed": self.failed, **figures},
        )


@dataclass(frozen=True)
class FieldTally:
    """How often a field of a JSON answer, whose key we do not know, was one of the reference's."""

    explained: int = 0
    unexplained: int = 0
    # A few of the distinct values that were explained.
    values: frozenset[str] = frozenset()

    @classmethod
    def of(cls, field: UnknownField) -> "FieldTally":
        """Count one value."""
        return cls(1, 0, frozenset([field.value])) if field.is_explained else cls(0, 1)

    def __add__(self, other: "FieldTally") -> "FieldTally":
        values = frozenset(sorted(self.values | other.values)[:_KEPT_VALUES])
        return FieldTally(
            self.explained + other.explained, self.unexplained + other.unexplained, values
        )


@dataclass(frozen=True, slots=True)
class Observation:
    """What is kept of one comparison, once its tensors are gone."""

    check: str
    traits: BatchTraits
    ratio: float
    concurrent: bool = False
    answered: bool = True
    parts: frozenset[str] = frozenset()
    failed_parts: frozenset[str] = frozenset()
    cause: Cause | None = None

    @classmethod
    def of(cls, check: str, comparison: Comparison, concurrent: bool = False) -> "Observation":
        """Reduce a comparison to what finding a trigger needs."""
        return cls(
            check,
            comparison.traits,
            comparison.worst.ratio,
            concurrent,
            comparison.answer is not None,
            frozenset(each.part for each in comparison.differences),
            frozenset(each.part for each in comparison.differences if not each.passed),
            None if comparison.passed else comparison.worst.cause,
        )

    @property
    def passed(self) -> bool:
        return self.ratio <= 1


@dataclass(frozen=True)
class Failure:
    """A failed comparison, with the round that it was in and the rounds that came before."""

    earlier: Sequence[Round]
    round: Round
    comparison: Comparison

    @property
    def alone(self) -> Round:
        """What to send to see the failure again, with nothing else in flight."""
        return Round([self.comparison.request]) if self.round.concurrent else self.round

    @property
    def difficulty(self) -> tuple[bool, bool, int, int]:
        """Sorts failures from the easiest to explain."""
        traits = self.comparison.traits
        marginal = self.comparison.worst.ratio < _CLEAR_RATIO
        size = traits.rows * traits.length
        return self.round.concurrent, marginal, len(self.alone.requests), size


class RequestLog:
    """Collects comparisons. The logs of chunks, which may run anywhere, merge into one."""

    def __init__(self, history: Iterable[Round] = ()) -> None:
        self.observations: list[Observation] = []
        self.total = Tally()
        # For each cause, the failure that will be easiest to explain, and a count of them all.
        self.failures: dict[Cause, Failure] = {}
        self._failed: dict[Cause, Tally] = {}
        self._first: dict[Cause, Failure] = {}
        self.history: deque[Round] = deque(history, maxlen=_HISTORY_ROUNDS)
        # Probes that the reference refuses, and rows on which honest references disagree.
        self.dropped: list[Any] = []
        self.undefined_rows = 0
        # Probes that nothing obliged the deployment to take, and that it refused.
        self.declined = 0
        # The probes that were meant to be taken, and those of them that were dropped.
        self.planned_probes = 0
        self.lost_probes = 0
        # By check, how many requests or examples were not sent, since the model had failed.
        self.cut_short: dict[str, int] = {}
        # By output and path.
        self.unknown_fields: dict[tuple[str, str], FieldTally] = {}
        # For each cause, the failed probes that are edits of a plain request.
        self.failed_edits: dict[Cause, list[Edited]] = {}
        self._kinds_seen: set[tuple[BatchTraits, Cause | None]] = set()
        self._closest: dict[str, Difference] = {}
        self._largest: dict[str, Difference] = {}

    @property
    def failure(self) -> Failure | None:
        """The failure that will be easiest to explain."""
        return min(self.failures.values(), key=lambda each: each.difficulty, default=None)

    @property
    def has_established_failure(self) -> bool:
        """Whether one cause has failed so often that more of the same would teach nothing."""
        return any(each.failed >= _ESTABLISHING_FAILURES for each in self._failed.values())

    @property
    def fails_nearly_always(self) -> bool:
        """Whether single rows fail when they are sent alone, so that no batch or order matters."""
        lone = [each for each in self.observations if each.traits.rows == 1 and not each.concurrent]
        failed = sum(not each.passed for each in lone)
        return failed >= max(_ESTABLISHING_FAILURES, _NEARLY_ALWAYS * len(lone))

    def by_cause(self) -> list["RequestLog"]:
        """Return a log for each cause, without the other causes' failures. The easiest is first."""
        logs = []
        for cause, failure in sorted(self.failures.items(), key=lambda item: item[1].difficulty):
            log = copy.copy(self)
            log.failures = {cause: failure}
            log.observations = [seen for seen in self.observations if seen.cause in (None, cause)]
            log.total = replace(self._failed[cause], compared=self.total.compared)
            logs.append(log)
        return logs

    def at_first_failure(self) -> "RequestLog":
        """Return a log of one cause with its earliest failure, which has the shortest past."""
        log = copy.copy(self)
        log.failures = {cause: self._first[cause] for cause in self.failures}
        return log

    def record(self, check: str, round: Round, comparisons: Sequence[Comparison]) -> None:
        """Add a round that a check has sent, with what became of it."""
        self.total += Tally.of(comparisons)
        self.undefined_rows += sum(each.undefined_rows for each in comparisons)
        for comparison in (each for each in comparisons if each.differences):
            self.observations.append(Observation.of(check, comparison, round.concurrent))
            self._note_errors(comparison.differences)
            for output, each in comparison.unknown_fields:
                self._note_field((output, each.path), FieldTally.of(each))
            if not comparison.passed:
                failure = Failure(tuple(self.history), round, comparison)
                self._note_failure(comparison.worst.cause, failure, Tally.of([comparison]))
        self.history.append(round)
        if _bytes_in(round) > _HISTORY_BYTES / _HISTORY_ROUNDS:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        size = sum(map(_bytes_in, self.history))
        while size > _HISTORY_BYTES and len(self.history) > _LEAST_HISTORY:
            size -= _bytes_in(self.history.popleft())

    def note_edited(self, probe: Edited, comparisons: Sequence[Comparison]) -> None:
        """Keep how a recorded probe was made, if it failed."""
        for each in comparisons:
            if not each.passed:
                self.failed_edits.setdefault(each.worst.cause, []).append(probe)

    def merge(self, later: "RequestLog") -> None:
        """Take in the log of a chunk, which was started from this one's history."""
        for seen in later.observations:
            kind = (seen.traits, seen.cause)
            if len(self.observations) < _MAX_ALIKE or kind not in self._kinds_seen:
                self.observations.append(seen)
                self._kinds_seen.add(kind)
        self.total += later.total
        self.dropped += later.dropped
        self.undefined_rows += later.undefined_rows
        self.history = later.history
        for key, tally in later.unknown_fields.items():
            self._note_field(key, tally)
        self._note_errors([*later._closest.values(), *later._largest.values()])
        for cause, failure in later.failures.items():
            self._note_failure(cause, failure, later._failed[cause])

    def tolerance_table(self, tolerances: Tolerances) -> Json:
        """For each part, describe the answer that came closest to its tolerance, or passed it."""
        table = {}
        for part, rounding in tolerances.rounding.items():
            closest = self._closest.get(part)
            allowed = closest.allowed if closest else tolerances.allowed(part)
            table[part] = {
                "error": closest and closest.error,
                "allowed": allowed,
                "margin": allowed / closest.error if closest and closest.error else None,
                "reason": (closest and closest.reason) or tolerances.reason(part, allowed),
                "reference_rounding": rounding.error,
                "largest_error": self._largest[part].error if closest else None,
            }
        return table

    def applied_curves(self, tolerances: Tolerances) -> dict[str, ToleranceCurve]:
        """Return each part's tolerances, widened as far as its closest answer needed."""
        curves = {}
        for part, curve in tolerances.curves.items():
            closest = self._closest.get(part, Difference(part))
            beyond = closest.allowed / tolerances.allowed(part) if tolerances.allowed(part) else 1
            curves[part] = curve.times(max(closest.widened, beyond))
        return curves

    def observation_table(self) -> list[Json]:
        """List every probe, and an even share of a long data check or exploration."""
        stride = len(self.observations) // _MAX_REPORTED + 1
        return [
            {
                "check": str(seen.check),
                "rows": seen.traits.rows,
                "length": seen.traits.length,
                "ratio": float(f"{seen.ratio:.3g}"),
                "passed": seen.passed,
            }
            for number, seen in enumerate(self.observations)
            if seen.check not in (CheckName.DATA, CheckName.EXPLORE) or number % stride == 0
        ]

    def _note_field(self, key: tuple[str, str], tally: FieldTally) -> None:
        # Keys may be made of the data, such as its words.
        if key in self.unknown_fields or len(self.unknown_fields) < _MAX_FIELDS:
            self.unknown_fields[key] = self.unknown_fields.get(key, FieldTally()) + tally

    def _note_failure(self, cause: Cause, failure: Failure, tally: Tally) -> None:
        # An error may quote its input in a way that makes every one look new.
        if cause not in self.failures and len(self.failures) >= _MAX_CAUSES:
            cause = next((known for known in self.failures if known.kind == cause.kind), cause)
        self._first.setdefault(cause, failure)
        known = self.failures.get(cause, failure)
        self.failures[cause] = min(known, failure, key=lambda each: each.difficulty)
        self._failed[cause] = self._failed.get(cause, Tally()) + tally

    def _note_errors(self, differences: Iterable[Difference]) -> None:
        for new in (each for each in differences if math.isfinite(each.error)):
            closest = self._closest.get(new.part, new)
            largest = self._largest.get(new.part, new)
            self._closest[new.part] = max(closest, new, key=lambda each: each.ratio)
            self._largest[new.part] = max(largest, new, key=lambda each: each.error)


def _bytes_in(round: Round) -> int:
    return sum(map(request_bytes, round.requests))
