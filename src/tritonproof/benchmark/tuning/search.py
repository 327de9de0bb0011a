"""Climb towards the fastest config one setting at a time, and hold finals between the best."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tritonproof.benchmark.alternation import ratio_figures
from tritonproof.benchmark.tuning.space import CandidateConfig, Space
from tritonproof.benchmark.tuning.trials import Figures, Trials
from tritonproof.core.results import Json
from tritonproof.progress import log
from tritonproof.reports.tuning import describe_changes

_PASSES = 2
_FINALISTS = 2
# A smaller gain in one short measurement is as likely to be noise.
_LEAST_GAIN = 1.03
# For these, a larger value is tried only while the one before it paid.
_IN_ORDER = ("limit", "delay")


@dataclass
class Search:
    """Remembers every measurement, so that it can go on after a winner has been rejected."""

    space: Space
    trials: Trials
    deadline: float
    measured: dict[CandidateConfig, Figures] = field(default_factory=dict)
    # How each finalist compared with the current config.
    gains: dict[CandidateConfig, Json] = field(default_factory=dict)
    ran_out: bool = False

    def winner(self, is_allowed: Callable[[CandidateConfig], bool]) -> CandidateConfig | None:
        """Return the best allowed candidate: the current one, unless another clearly beats it."""
        current = self.space.current
        self._measure(current, None)
        self._climb(is_allowed)
        finalists = [each for each in self._ranked(is_allowed) if each != current][:_FINALISTS]
        if finalists:
            keeps_bound = self.measured[current].throughput > 0
            self._hold_finals([current, *finalists] if keeps_bound else finalists)
        finalists = [each for each in finalists if self.measured[each].throughput]
        fallback = None
        if is_allowed(current) and self.measured[current].throughput:
            fallback = current
            finalists = [f for f in finalists if self.gains.get(f, {}).get("faster") == "served"]
        return max(finalists, key=lambda each: self.measured[each].throughput, default=fallback)

    def _climb(self, is_allowed: Callable[[CandidateConfig], bool]) -> None:
        starts = (self.space.current, *self._ranked(lambda _: True))
        unmerged = next(filter(is_allowed, map(self.space.unmerged, starts)), None)
        if unmerged and not self._ranked(is_allowed):
            self._measure(unmerged, None)
        leader = next(iter(self._ranked(is_allowed)), self.space.current)
        for _ in range(_PASSES):
            start = leader
            for key, setting in self.space.settings():
                for candidate in filter(is_allowed, self.space.variations(leader, key, setting)):
                    if candidate not in self.measured and time.monotonic() > self.deadline:
                        self.ran_out = True
                        return
                    best = self.measured[leader]
                    if self._measure(candidate, best).throughput > _LEAST_GAIN * best.throughput:
                        leader = candidate
                    elif setting in _IN_ORDER:
                        break
            if leader == start:
                return

    def _ranked(self, is_allowed: Callable[[CandidateConfig], bool]) -> list[CandidateConfig]:
        running = (each for each, f in self.measured.items() if f.throughput and is_allowed(each))
        return sorted(running, key=lambda each: -self.measured[each].throughput)

    def _measure(self, candidate: CandidateConfig, leader: Figures | None) -> Figures:
        if candidate not in self.measured:
            figures = self.measured[candidate] = self.trials.measure(candidate, leader)
            outcome = figures.problem or f"{figures.throughput:,.1f} samples a second"
            left = max(self.deadline - time.monotonic(), 0)
            words = describe_changes(candidate.precision, candidate.changes)
            log.info("Candidate %d, %s: %s (%.0f s left)", len(self.measured), words, outcome, left)
        return self.measured[candidate]

    def _hold_finals(self, finalists: list[CandidateConfig]) -> None:
        log.info("Comparing %d finalists in alternating rounds", len(finalists))
        final = self.trials.compare({each: self.measured[each] for each in finalists})
        self.measured |= final
        current = final.get(self.space.current)
        for candidate, figures in final.items():
            if current and candidate != self.space.current:
                self.gains[candidate] = ratio_figures(_as_side(current), _as_side(figures))


def _as_side(figures: Figures) -> Json:
    # A round over the bound counts as next to nothing.
    return {"errors": 0, "rounds": [throughput or 1e-9 for throughput in figures.rounds]}
