"""Hold the answers that a model gives under load to the same standard as any other."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tritonproof.benchmark.level import Measurement
from tritonproof.benchmark.workload import Requests, Workload
from tritonproof.core.results import CheckResult
from tritonproof.core.rounds import Round
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.request_log import Tally
from tritonproof.validation.session import Session

# Sampled responses are judged in groups, as if each group had been in flight together.
_GROUP = 16


def checks_under_load(workload: Workload, session: Session) -> Iterator[Check]:
    """Yield the checks of a benchmark whose answers are compared with the reference."""
    requests = workload.requests(session.client)
    yield from workload.checks_at_rest(session, requests)
    yield UnderLoadCheck(workload, requests)


@dataclass
class UnderLoadCheck(Check):
    """Runs the benchmark, and compares each distinct response between its levels."""

    workload: Workload
    requests: Requests
    name: str = "under-load"

    def run(self, context: CheckContext) -> Iterator[CheckResult]:
        session = context.session
        everything = [request for each in self.requests.values() for request in each]
        comparator = session.comparator_for(self.name).prepared(everything)
        # The reference must not share the machine with what is measured.
        context.run.reference.source.release(None)
        tally = Tally()
        covered = 0

        def inspect(size: int, measurement: Measurement) -> None:
            nonlocal tally, covered
            covered += measurement.covered
            for start in range(0, len(measurement.samples), _GROUP):
                payloads, outcomes = zip(*measurement.samples[start : start + _GROUP], strict=True)
                round = Round([self.requests[size][each] for each in payloads], "concurrent")
                comparisons = comparator.compare(round, outcomes)
                context.log.record(self.name, round, comparisons)
                tally += Tally.of(comparisons)

        yield from self.workload.measure(session.client, self.requests, inspect)
        about = f"the distinct responses among {covered:,}" if covered else "no response came"
        result = tally.result(self.name, about, session.unit)
        headline = f"{covered:,} responses under load match the reference"
        if tally.caveat:
            headline = f"{covered:,} responses under load: {tally.caveat}"
        if tally.needs_quality and result.status == "pass":
            result = replace(result, status="inconclusive")
        rows = sum(size * len(each) for size, each in self.requests.items())
        yield replace(
            result,
            examples=min(rows, len(context.examples)) if tally.compared else 0,
            headline=headline,
            notes=("This checks the benchmark's requests only. `validate` checks the model.",),
        )
