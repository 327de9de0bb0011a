"""The account of a run: all that it met was compared, or the user has said that it need not be."""

import shlex
from collections.abc import Iterator

from tritonproof.core.check_names import CheckName
from tritonproof.core.ignoring import is_ignored
from tritonproof.core.results import CheckResult, Diagnosis, Unaccounted
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.request_log import FieldTally
from tritonproof.validation.session import Accepted

# Past this share of dropped probes or undefined rows, too little of the plan was carried out.
_MOST_LOST = 0.1
# A field that is the reference's this often, and with so many distinct values, is meant to be.
_NEARLY_ALWAYS = 0.9
_TELLING_VALUES = 8
_SHOWN = 6


class CoverageCheck(Check):
    """Makes the run inconclusive if anything was neither compared nor ignored."""

    name = CheckName.COVERAGE

    def run(self, context: CheckContext) -> CheckResult:
        accepted = context.session.accepted(context.log)
        fields = {
            name: tally
            for name, tally in _fields(context, accepted).items()
            if not is_ignored(name, context.run.standard.ignored)
        }
        for name, tally in fields.items():
            total = tally.explained + tally.unexplained
            is_meant = (
                len(tally.values) >= _TELLING_VALUES and tally.explained >= _NEARLY_ALWAYS * total
            )
            if is_meant and tally.unexplained:
                detail = (
                    f"{name} is not the reference's in {tally.unexplained:,} of {total:,} values"
                )
                diagnosis = Diagnosis("serving", "The rest of those answers is right.")
                return CheckResult(self.name, "fail", detail, total, diagnosis=diagnosis)

        left = unaccounted_in(context, accepted)
        if not left:
            detail = "every input, output, field and setting was compared or is ignored"
            return CheckResult(self.name, "pass", detail, context.log.total.compared)
        named = [f"'{each.name}' ({each.why})" for each in left[:_SHOWN]]
        if left[_SHOWN:]:
            named.append(f"{len(left) - _SHOWN} more")
        flags = shlex.join(word for each in left for word in ("--ignore", each.name))
        detail = f"not compared: {'; '.join(named)}. If that is as you want it, add: {flags}"
        return CheckResult(self.name, "inconclusive", detail, len(left))


def unaccounted_in(context: CheckContext, accepted: Accepted) -> list[Unaccounted]:
    """Return what was neither compared nor ignored, each name once."""
    found = [
        *accepted.unaccounted,
        *(each for result in context.results for each in result.unaccounted),
        *_lost(context),
    ]
    for name, tally in _fields(context, accepted).items():
        if tally.unexplained:
            found.append(Unaccounted(name, "a field that is nothing that the reference gives"))
    ignored = context.run.standard.ignored
    return list({each.name: each for each in found if not is_ignored(each.name, ignored)}.values())


def _fields(context: CheckContext, accepted: Accepted) -> dict[str, FieldTally]:
    return {
        accepted.served_names.get(output, output) + path: tally
        for (output, path), tally in context.log.unknown_fields.items()
    }


def _lost(context: CheckContext) -> Iterator[Unaccounted]:
    log = context.log
    if log.lost_probes > _MOST_LOST * log.planned_probes:
        why = f"the reference refuses {log.lost_probes:,} of {log.planned_probes:,} probes"
        yield Unaccounted("dropped-probes", why)
    rows = sum(seen.traits.rows for seen in log.observations)
    if log.undefined_rows > _MOST_LOST * max(rows, 1):
        why = f"{log.undefined_rows:,} rows have no one right answer"
        yield Unaccounted("undefined-rows", why)
