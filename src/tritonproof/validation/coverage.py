"""What a run exercised, against what the deployment accepts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tritonproof.reports.results import Json
from tritonproof.reports.wording import counted
from tritonproof.validation.checks import CheckContext
from tritonproof.validation.request_log import Observation

_ALWAYS = "values and shapes between those that were sampled"


@dataclass(frozen=True)
class Reach:
    """What a deployment accepts, and how much of its ids and outputs the probes covered."""

    # The longest input and the largest batch. None where the deployment states no limit.
    longest: int | None
    most_rows: int | None
    # For each kind of id, how many distinct ones were compared and how many there are.
    ids: Mapping[str, tuple[int, int]]
    # For each output, whether it was compared with anything.
    outputs: Mapping[str, bool]
    # Whatever else this kind of model leaves untested.
    gaps: Sequence[str] = ()
    # Why some rows have no one right answer.
    why_undefined: str = "torch's own attention kernels disagree"


def coverage_of(context: CheckContext) -> Json:
    """Return the report's `coverage`."""
    seen = context.log.observations
    if not (context.open_session and seen):
        untested = ["any input but the examples in the golden file"] * context.spec.golden_only
        return {"exercised": {}, "accepted": {}, "untested": untested or ["everything"]}
    reach = context.session.reach(context.log)
    lengths = sorted({each.traits.length for each in seen})
    sizes = sorted({each.traits.rows for each in seen})
    return {
        "exercised": {
            "lengths": {"min": lengths[0], "max": lengths[-1], "distinct": len(lengths)},
            "batch_sizes": sizes,
            "ids": {name: covered for name, (covered, _) in reach.ids.items()},
            "outputs": [name for name, compared in reach.outputs.items() if compared],
        },
        "accepted": {
            "lengths": {"max": reach.longest},
            "batch_sizes": {"max": reach.most_rows},
            "ids": {name: total for name, (_, total) in reach.ids.items()},
            "outputs": list(reach.outputs),
        },
        "untested": [*_shapes(seen, reach), *_contents(context, reach)] or [_ALWAYS],
    }


def _shapes(seen: Sequence[Observation], reach: Reach) -> Iterator[str]:
    longest = max(seen, key=lambda each: each.traits.length).traits
    if reach.longest is None or longest.length < reach.longest:
        limit = f" (it takes {reach.longest:,})" if reach.longest else ""
        yield f"inputs past {longest.length:,} {longest.unit}{limit}"
    rows = max(each.traits.rows for each in seen)
    if reach.most_rows is None or rows < reach.most_rows:
        limit = f" (it takes {reach.most_rows:,})" if reach.most_rows else ""
        yield f"batches past {counted(rows, 'row')}{limit}"


def _contents(context: CheckContext, reach: Reach) -> Iterator[str]:
    log = context.log
    for name, (covered, total) in reach.ids.items():
        if covered < total:
            yield f"{total - covered:,} of {total:,} {name}"
    if others := [name for name, compared in reach.outputs.items() if not compared]:
        yield f"the output {', '.join(others)}"
    if context.spec.stop_early and (left := len(context.examples) - len(context.session.examples)):
        yield f"{left:,} of {len(context.examples):,} examples, as the verdict was decided early"
    if log.dropped:
        yield f"{counted(len(log.dropped), 'probe')} that the reference refuses"
    if log.declined:
        yield f"{counted(log.declined, 'probe')} of sizes that only the reference takes"
    if log.undefined_rows:
        rows = counted(log.undefined_rows, "row")
        yield f"{rows} on which {reach.why_undefined}, and so are undefined"
    yield from reach.gaps
    yield from (gap for result in context.results for gap in result.untested)
