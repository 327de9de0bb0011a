"""What a run exercised, against what the deployment accepts."""

from collections.abc import Iterator, Sequence

from tritonproof.core.check_names import CheckName
from tritonproof.core.results import Json
from tritonproof.reports.wording import counted
from tritonproof.validation.account import unaccounted_in
from tritonproof.validation.checks import CheckContext
from tritonproof.validation.request_log import Observation, RequestLog
from tritonproof.validation.session import Accepted

_ALWAYS = "values and shapes between those that were sampled"
_SHOWN_LINES = 8


def coverage_of(context: CheckContext) -> Json:
    """Return the report's `coverage`."""
    seen = context.log.observations
    if not (context.open_session and seen):
        untested = "everything"
        if context.run.golden_only:
            untested = "any input but the examples in the golden file"
        nothing: Json = {"exercised": {}, "accepted": {}, "scripts": {}, "cut_short": {}}
        return nothing | {"untested": [untested], "unaccounted": []}
    accepted = context.session.accepted(context.log)
    lengths = sorted({each.traits.length for each in seen})
    sizes = sorted({each.traits.rows for each in seen})
    gaps = [*_shapes(seen, accepted), *_contents(context, accepted)]
    return {
        "exercised": {
            "lengths": {"min": lengths[0], "max": lengths[-1], "distinct": len(lengths)},
            "batch_sizes": sizes,
            "ids": {name: covered for name, (covered, _) in accepted.ids.items()},
            "outputs": [name for name, compared in accepted.outputs.items() if compared],
        },
        "accepted": {
            "lengths": {"max": accepted.longest},
            "batch_sizes": {"max": accepted.most_rows},
            "ids": {name: total for name, (_, total) in accepted.ids.items()},
            "outputs": list(accepted.outputs),
        },
        "scripts": dict(context.unreached_lines),
        "cut_short": dict(context.log.cut_short),
        "untested": [*gaps, *_lines(context)] or [_ALWAYS],
        "unaccounted": [each.name for each in unaccounted_in(context, accepted)],
    }


def cut_short_notes(log: RequestLog) -> list[str]:
    """Say what was not sent because the model had already failed."""
    examples = log.cut_short.get(CheckName.DATA, 0)
    probes = sum(log.cut_short.values()) - examples
    parts = [counted(n, word) for n, word in ((probes, "probe"), (examples, "example")) if n]
    if not parts:
        return []
    return [f"Cut short once it had failed, by {' and '.join(parts)}. --exhaustive sends them all."]


def _shapes(seen: Sequence[Observation], accepted: Accepted) -> Iterator[str]:
    longest = max(seen, key=lambda each: each.traits.length).traits
    if accepted.longest is None or longest.length < accepted.longest:
        limit = f" (it takes {accepted.longest:,})" if accepted.longest else ""
        yield f"inputs past {longest.length:,} {longest.unit}{limit}"
    rows = max(each.traits.rows for each in seen)
    if accepted.most_rows is None or rows < accepted.most_rows:
        limit = f" (it takes {accepted.most_rows:,})" if accepted.most_rows else ""
        yield f"batches past {counted(rows, 'row')}{limit}"


def _contents(context: CheckContext, accepted: Accepted) -> Iterator[str]:
    log = context.log
    for name, (covered, total) in accepted.ids.items():
        if covered < total:
            yield f"{total - covered:,} of {total:,} {name}"
    if others := [name for name, compared in accepted.outputs.items() if not compared]:
        yield f"the output {', '.join(others)}"
    left = len(context.examples) - len(context.session.examples)
    if context.run.standard.stop_early and left:
        yield f"{left:,} of {len(context.examples):,} examples, as the verdict was decided early"
    if log.dropped:
        yield f"{counted(len(log.dropped), 'probe')} that the reference refuses"
    if log.declined:
        probes = counted(log.declined, "probe")
        yield f"{probes} of sizes, keys or values that only the reference takes"
    if log.undefined_rows:
        rows = counted(log.undefined_rows, "row")
        yield f"{rows} on which {accepted.why_undefined}, and so are undefined"
    yield from accepted.gaps
    yield from (gap for result in context.results for gap in result.untested)


def _lines(context: CheckContext) -> Iterator[str]:
    files = context.run.files
    if not context.unreached_lines and files and files.has_scripts():
        yield "which lines of its scripts ran"
    for script, lines in context.unreached_lines.items():
        if lines:
            shown = ", ".join(map(str, lines[:_SHOWN_LINES]))
            more = f" and {len(lines) - _SHOWN_LINES} more" if lines[_SHOWN_LINES:] else ""
            yield f"{'lines' if lines[1:] else 'line'} {shown}{more} of {script}"
