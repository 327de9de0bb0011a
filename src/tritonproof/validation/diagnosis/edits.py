"""Name the trigger of a fault that only edits of a plain request show."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tritonproof.core.constants import Constant, bound_near
from tritonproof.tasks.edits.base import Edit, Request
from tritonproof.validation.edit_plan import Edited
from tritonproof.validation.request_log import RequestLog

_MOST_NAMED = 3


@dataclass(frozen=True)
class EditTrigger:
    """The conditions under which a fault shows, and the constants that they come from."""

    words: str
    constants: Sequence[Constant]


@dataclass(frozen=True)
class EditDiagnosis:
    """Takes a failed probe's edits away one by one, to see which of them the fault needs."""

    log: RequestLog
    constants: Sequence[Constant]
    fails: Callable[[Request], bool]

    def trigger(self) -> EditTrigger | None:
        """Return None if other requests fail too, or the plain one that was edited does."""
        failed = failed_edits(self.log)
        assert self.log.failure
        request = self.log.failure.comparison.request
        probe = next((each for each in failed if each.request is request), None)
        if probe is None or self.fails(probe.plain):
            return None
        edits = self._needed(probe)
        conditions = [self._condition(edit, edits, probe.plain) for edit in edits]
        confirmed = " and ".join(dict.fromkeys(words for words, _ in conditions))
        others = list(self._others(failed, edits))
        counts = Counter({confirmed: len(failed) - len(others)}) + Counter(others)
        phrases = [phrase for phrase, _ in counts.most_common(_MOST_NAMED)]
        named = ", or ".join(phrases) + (", and the like" if len(counts) > _MOST_NAMED else "")
        aimed = [c for c in probe.constants if any(c.shown in each.phrase for each in edits)]
        bounds = [constant for _, constant in conditions if constant]
        constants = [each for each in (*bounds, *aimed) if each.shown in named]
        origins = dict.fromkeys(each.origin for each in constants)
        return EditTrigger(" ".join([f"Only {named}.", *origins]), constants)

    def _others(self, failed: Sequence[Edited], needed: Sequence[Edit]) -> Iterator[str]:
        """An input that is too large is so in every unit, so one size stands for the others."""
        has_size = any(edit.measure for edit in needed)
        own = {edit.phrase for edit in needed}
        for probe in failed:
            is_size = any(edit.measure for edit in probe.edits)
            if not (own & {edit.phrase for edit in probe.edits} or (is_size and has_size)):
                has_size |= is_size
                yield f"with {probe.phrase}"

    def _fails_with(self, edits: Sequence[Edit], plain: Request) -> bool | None:
        """Return None if the limits rule the result out."""
        request = plain
        for edit in edits:
            request = edit.apply(request)
            if request is None:
                return None
        return self.fails(request)

    def _needed(self, probe: Edited) -> list[Edit]:
        edits = list(probe.edits)
        for edit in probe.edits:
            rest = [each for each in edits if each is not edit]
            if rest and self._fails_with(rest, probe.plain):
                edits = rest
        sizes = [edit for edit in edits if edit.measure]
        others = [edit for edit in edits if not edit.measure]
        if sizes and others:
            # A size is exact only if no later edit adds to it, which it may have needed.
            larger = [e.measure.at(e.size + e.size // 4) for e in sizes if e.measure]
            orders = ([*others, *sizes], [*others, *larger])
            return next((each for each in orders if self._fails_with(each, probe.plain)), edits)
        return edits

    def _condition(
        self, edit: Edit, edits: Sequence[Edit], plain: Request
    ) -> tuple[str, Constant | None]:
        """Find, for a size, between which bounds the fault shows, and the constant behind one."""
        measure = edit.measure
        if measure is None:
            return f"with {edit.phrase}", None

        def fails_at(size: int) -> bool | None:
            resized = [measure.at(size) if each is edit else each for each in edits]
            return self._fails_with(resized, plain)

        size = edit.size
        smaller = (n for n in (size // 2, size // 16, measure.least) if measure.least <= n < size)
        below = next((n for n in smaller if fails_at(n) is False), None)
        above = min(2 * size + 2, measure.most if edit.is_large else measure.usual)
        ends = above > size and fails_at(above) is False
        last = size
        if ends:
            last = bisect_left(range(above), True, lo=size + 1, key=lambda n: not fails_at(n)) - 1
        if below is None:
            words = f"with at most {last:,} {measure.unit}" if ends else f"with {edit.phrase}"
            return words, None
        first = bisect_left(range(size), True, lo=below + 1, key=lambda n: bool(fails_at(n)))
        constant = bound_near(first, self.constants)
        if ends:
            sizes = f"exactly {first:,}" if first == last else f"{first:,} to {last:,}"
            return f"with {sizes} {measure.unit}", constant
        bound = min(int(constant.value), first - 1) if constant else first - 1
        return f"past {bound:,} {measure.unit}", constant


def failed_edits(log: RequestLog) -> list[Edited]:
    """Return the failed probes of a log with one cause, if all of them are edits."""
    [cause] = log.failures
    edited = log.failed_edits.get(cause, [])
    return edited if len(edited) == log.total.failed else []


def exclusion_hints(log: RequestLog) -> Iterator[str]:
    """Suggest the kinds of input to exclude, if that would rule out every failure."""
    kinds = [{edit.kind for edit in probe.edits} - {None} for probe in failed_edits(log)]
    if kinds and all(kinds):
        listed = ", ".join(sorted(map(str, set().union(*kinds))))
        yield f"If no client sends that, put in a spec: 'limits: {{exclude: [{listed}]}}'."
