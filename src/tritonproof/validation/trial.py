"""Run rounds of requests past the judge, and keep a bounded record of what happened."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from tritonproof.reports.report import Json, check_result
from tritonproof.reports.wording import counted
from tritonproof.tasks.base import BatchTraits
from tritonproof.tensors import Arrays
from tritonproof.validation.comparison import Expectation, share
from tritonproof.validation.exchange import ServedModel
from tritonproof.validation.judge import Judge, Ruling

_HISTORY_ROUNDS = 400
# Past this, an error is clearly no accident of rounding, and a smaller input matters more.
_CLEAR_RATIO = 4

Round = Sequence[Arrays]


@dataclass(frozen=True, slots=True)
class Observation:
    check: str
    traits: BatchTraits
    ratio: float
    concurrent: bool = False

    @property
    def passed(self) -> bool:
        return self.ratio <= 1


@dataclass(frozen=True)
class Failure:
    earlier: Sequence[Round]
    round: Round
    index: int
    ruling: Ruling

    @property
    def inputs(self) -> Arrays:
        return self.round[self.index]

    @property
    def concurrent(self) -> bool:
        return len(self.round) > 1


@dataclass
class Tally:
    started: float = field(default_factory=time.monotonic)
    requests: int = 0
    failed: int = 0
    worst: Ruling | None = None

    def add(self, ruling: Ruling) -> None:
        self.requests += 1
        self.failed += not ruling.passed
        if self.worst is None or ruling.ratio > self.worst.ratio:
            self.worst = ruling

    def failure_summary(self) -> str:
        assert self.worst
        return f"{self.worst.describe()} in {self.failed} of {counted(self.requests, 'request')}"

    def result(self, name: str, about: str, **more: object) -> Json:
        if self.worst is None:
            return check_result(name, "skipped", about)
        if not self.worst.tight:
            about += "; no tolerance applied, only shape, finiteness and mixed-up rows"
        return check_result(
            name,
            "fail" if self.failed else "pass",
            self.failure_summary()
            if self.failed
            else f"{counted(self.requests, 'request')}: {about}",
            requests=self.requests,
            failed=self.failed,
            seconds=round(time.monotonic() - self.started, 3),
            **more,
        )


class Trial:
    def __init__(self, served: ServedModel, judge: Judge) -> None:
        self.served = served
        self.judge = judge
        self.observations: list[Observation] = []
        self.total = Tally()
        # The failure that will be easiest to explain.
        self.failure: Failure | None = None
        self._failure_rank = (True, True, math.inf)
        self._history: deque[Round] = deque(maxlen=_HISTORY_ROUNDS)
        self._largest_errors: dict[str, float] = {}
        self._closest: dict[str, tuple[float, float]] = {}

    def send(
        self,
        check: str,
        tally: Tally,
        requests: Round,
        expected: Sequence[Expectation],
        asynchronous: bool,
    ) -> list[Ruling]:
        outcomes = self.served.send(requests, asynchronous)
        return self.record(check, tally, requests, self.judge.rule(requests, expected, outcomes))

    def record(
        self, check: str, tally: Tally, requests: Round, rulings: list[Ruling]
    ) -> list[Ruling]:
        for index, ruling in enumerate(rulings):
            traits, concurrent = self.judge.codec.traits(requests[index]), len(requests) > 1
            self.observations.append(Observation(check, traits, ruling.ratio, concurrent))
            tally.add(ruling)
            self.total.add(ruling)
            self._note_errors(ruling)
            rank = (concurrent, ruling.ratio < _CLEAR_RATIO, traits.rows * traits.length)
            if not ruling.passed and rank < self._failure_rank:
                self.failure = Failure(tuple(self._history), requests, index, ruling)
                self._failure_rank = rank
        self._history.append(requests)
        return rulings

    def tolerance_table(self) -> Json:
        """For each output, the response that came closest to its tolerance, or furthest past it."""
        tolerances, table = self.judge.tolerances, {}
        for output, usual in tolerances.allowed.items():
            error, allowed = self._closest.get(output, (None, usual))
            table[output] = {
                "error": error,
                "allowed": allowed,
                "margin": allowed / error if error else None,
                "reason": tolerances.reason(output, allowed),
                "reference_rounding": tolerances.rounding(output).error,
                "largest_error": self._largest_errors.get(output),
            }
        return table

    def _note_errors(self, ruling: Ruling) -> None:
        for output, error in ruling.comparison.errors.items() if ruling.tight else ():
            if math.isfinite(error):
                pair = (error, ruling.allowed[output])
                closest = self._closest.get(output, pair)
                self._closest[output] = max(closest, pair, key=lambda each: share(*each))
                self._largest_errors[output] = max(error, self._largest_errors.get(output, 0))
