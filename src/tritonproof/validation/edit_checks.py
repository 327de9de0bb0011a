"""The checks that send edits of plain requests: for constants, for absences, and at random."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tritonproof import progress
from tritonproof.core.check_names import CheckName
from tritonproof.core.constants import Constant, Rank
from tritonproof.core.results import CheckResult
from tritonproof.reports.wording import counted
from tritonproof.tasks.codec import one_of
from tritonproof.tensors import request_bytes
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.edit_plan import Aimed, Edited, EditPlan
from tritonproof.validation.request_log import Tally
from tritonproof.validation.session import Session

# No check starts an edit after this long.
_MOST_SECONDS = 30
# The log keeps the latest few hundred requests, but none of these that is larger.
_MOST_REMEMBERED_BYTES = 1 << 19
# What exploring gets unless the user gives it longer. The share is of the constants' probes.
_BRIEF_SHARE = 0.15
_BRIEF_SECONDS = 3
_SPARE_DRAWS = 2
_ENOUGH_FAILURES = 12
# The condition for a line is nearly always within this many lines above it.
_LINES_ABOVE = 8
_MOST_KEPT = 16
_MOST_STACKED = 6


@dataclass
class EditSender:
    """Sends one session's edits, and keeps those that take a script to new lines."""

    session: Session
    kept: list[Edited] = field(default_factory=list)
    # The edits for constants that no check has had time for.
    untried: list[Aimed] = field(default_factory=list)
    _reached: set[tuple[str, int]] = field(default_factory=set)

    @property
    def plan(self) -> EditPlan:
        return self.session.edit_plan

    def send_all(
        self, context: CheckContext, check: str, edits: Sequence[Aimed], seconds: float
    ) -> tuple[Tally, list[Aimed]]:
        """Send the edits in order while there is time, and return those that are left too."""
        deadline = time.monotonic() + seconds
        tally = Tally()
        left = []
        self.forget_lines(context)
        title = f"Probing {check}"
        with progress.counting(title, len(edits), "requests", announce=False) as advance:
            for number, aimed in enumerate(edits):
                if tally.failed >= _ENOUGH_FAILURES:
                    break
                if time.monotonic() > deadline:
                    left.append(aimed)
                elif probe := self.plan.applied(aimed, number):
                    tally += self.send(context, check, probe)
                advance(1)
        return tally, left

    def send(self, context: CheckContext, check: str, probe: Edited) -> Tally:
        """Send one probe, and compare its answer."""
        log = context.log
        comparisons = context.session.exchange(check, [probe.round], log, lambda _: None)
        log.note_edited(probe, comparisons)
        if comparisons and request_bytes(probe.request) > _MOST_REMEMBERED_BYTES:
            log.history.pop()
        if self._reaches_new_lines(context) and len(self.kept) < _MOST_KEPT:
            self.kept.append(probe)
        return Tally.of(comparisons)

    def forget_lines(self, context: CheckContext) -> None:
        """Keep the lines that other requests have run from being put down to the next probe."""
        if context.lines:
            context.lines.newly_run()

    def _reaches_new_lines(self, context: CheckContext) -> bool:
        """Say whether the last probe ran a line that no edit before it did."""
        new = context.lines.newly_run() - self._reached if context.lines else set()
        self._reached |= new
        return bool(new)


@dataclass
class EditCheck(Check):
    """A check that sends edits. Where plain requests fail, those would only blur the trigger."""

    sender: EditSender
    needs = ("reference", "plain-requests-pass")


class ConstantsCheck(EditCheck):
    """Tries the numbers and strings that the deployment and the reference hold."""

    name = CheckName.CONSTANTS

    def applies(self, context: CheckContext) -> bool:
        return bool(context.run.constants and self.sender.plan.for_constants)

    def run(self, context: CheckContext) -> CheckResult:
        plan = self.sender.plan
        tally, left = self.sender.send_all(context, self.name, plan.first_constants, _MOST_SECONDS)
        self.sender.untried = left + plan.for_constants[len(plan.first_constants) :]
        constants = {constant for _, constant in plan.for_constants if constant}
        files = counted(len({each.file for each in constants}), "file")
        about = f"on and around {counted(len(constants), 'constant')} in {files}"
        return context.result_of(self.name, about, tally)


class AbsencesCheck(EditCheck):
    """Sends missing cells, unseen categories, and inputs with nothing to find in them."""

    name = CheckName.ABSENCES

    def applies(self, context: CheckContext) -> bool:
        return bool(self.sender.plan.absences)

    def run(self, context: CheckContext) -> CheckResult:
        edits = self.sender.plan.absences
        tally, _ = self.sender.send_all(context, self.name, edits, _MOST_SECONDS)
        return context.result_of(self.name, _phrases(edits), tally)


class VariationsCheck(EditCheck):
    """Sends the user's examples cropped, resized, lengthened, and pasted into one another."""

    name = CheckName.VARIATIONS

    def applies(self, context: CheckContext) -> bool:
        return bool(self.sender.plan.first_variations)

    def run(self, context: CheckContext) -> CheckResult:
        plan = self.sender.plan
        tally, _ = self.sender.send_all(context, self.name, plan.first_variations, _MOST_SECONDS)
        sent = tally.compared
        for _ in range(_SPARE_DRAWS):
            if tally.says_too_little(sent):
                more, _ = self.sender.send_all(context, self.name, plan.variations(), _MOST_SECONDS)
                tally += more
        return context.result_of(self.name, _phrases(plan.first_variations), tally, sent)


class ExploreCheck(EditCheck):
    """Stacks edits at random, and favours those that lead towards lines which have not run."""

    name = CheckName.EXPLORE
    needs = ("reference", "no-failure")

    def applies(self, context: CheckContext) -> bool:
        return bool(context.lines or context.run.standard.explore or self.sender.untried)

    def run(self, context: CheckContext) -> CheckResult:
        seconds = context.run.standard.explore
        tally = Tally()
        about = "no probe or constant leads to further lines"
        if context.run.reference_first:
            about = "the reference has finished before the server started"
        elif seconds is not None:
            tally = self._explore(context, seconds, math.inf)
            about = f"edits at random, for {seconds:g} s"
        elif self.sender.kept[1:] or any(self._towards(self._unreached(context))):
            most = self.sender.plan.most_edits * _BRIEF_SHARE
            tally = self._explore(context, _BRIEF_SECONDS, most)
            about = "edits at random of the probes that took a script to new lines"
        result = context.result_of(self.name, about, tally)
        if untried := len({constant for _, constant in self.sender.untried}):
            gap = f"some probes of {counted(untried, 'constant')} (give --explore SECONDS)"
            return replace(result, untested=(gap,))
        return result

    def _unreached(self, context: CheckContext) -> dict[str, list[int]]:
        return context.lines.unreached() if context.lines else {}

    def _explore(self, context: CheckContext, seconds: float, most: float) -> Tally:
        sender = self.sender
        deadline = time.monotonic() + seconds
        tally = Tally()
        if math.isinf(most):
            tally, sender.untried = sender.send_all(context, self.name, sender.untried, seconds)
        random = context.run.standard.random("exploring")
        anywhere = [*sender.plan.for_constants, *sender.plan.absences]
        promising: list[Aimed] = []
        kept = None
        tries = 0
        with progress.waiting(f"Exploring for {seconds:g} s", announce=seconds > _BRIEF_SECONDS):
            while tries < most and time.monotonic() < deadline and not tally.failed:
                if kept != len(sender.kept):
                    kept = len(sender.kept)
                    promising = list(self._towards(self._unreached(context)))
                tries += 1
                if probe := self._drawn(promising, anywhere, random):
                    tally += sender.send(context, self.name, probe)
        return tally

    def _towards(self, unreached: dict[str, list[int]]) -> Iterator[Aimed]:
        """Yield the edits for the constants in the conditions above those lines."""

        def guards(constant: Constant) -> bool:
            lines = unreached.get(constant.file, ())
            return any(0 <= line - (constant.line or 0) <= _LINES_ABOVE for line in lines)

        plan = self.sender.plan
        near = {c.value: c for c in plan.constants if c.rank == Rank.DECIDING and guards(c)}
        for constant in near.values():
            yield from ((edit, constant) for edit in plan.edits_for(constant) if edit.rank < 2)

    def _drawn(
        self, promising: Sequence[Aimed], anywhere: Sequence[Aimed], random: np.random.Generator
    ) -> Edited | None:
        plan = self.sender.plan
        kept = [each for each in self.sender.kept if len(each.edits) < _MOST_STACKED]
        plain = one_of(plan.plain, random)
        probe: Edited | None = Edited(plain, plain, ())
        if kept and random.random() < 0.7:
            probe = one_of(kept, random)
        chosen: list[Aimed] = []
        for _ in range(random.integers(1, 4)):
            unaimed = plan.unaimed(random)
            sources = (promising, promising, promising, anywhere, unaimed, unaimed)
            if source := one_of(sources, random) or unaimed:
                chosen.append(one_of(source, random))
        # A new size could cut off what another edit has put in.
        for edit, constant in sorted(chosen, key=lambda aimed: aimed[0].measure is None):
            probe = probe and probe.then(edit, constant)
        return probe if chosen else None


def edit_checks(session: Session) -> tuple[list[Check], Check]:
    """Return the checks that go before the user's data, and the one that goes after it."""
    sender = EditSender(session)
    before: list[Check] = [VariationsCheck(sender), AbsencesCheck(sender), ConstantsCheck(sender)]
    return before, ExploreCheck(sender)


def _phrases(edits: Sequence[Aimed]) -> str:
    return ", ".join(list(dict.fromkeys(edit.phrase for edit, _ in edits))[:6])
