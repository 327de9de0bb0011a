"""Run the plan's checks on the server."""

from collections.abc import Sequence

from tritonproof import progress
from tritonproof.reports.report import Json
from tritonproof.validation.plan import ProbeCheck
from tritonproof.validation.trial import Tally, Trial


def run_probes(checks: Sequence[ProbeCheck], trial: Trial, notes: list[str]) -> list[Json]:
    total = sum(len(probes) for check in checks for probes in check.rounds)
    with progress.counting("Probing", total, "requests") as advance:
        results = []
        for check in checks:
            tally = Tally()
            # All of one side first: torch and the server slow each other when they take turns.
            distinct = {id(probe): probe for probes in check.rounds for probe in probes}
            expected = {key: trial.judge.expect(probe.inputs) for key, probe in distinct.items()}
            concurrent = any(len(probes) > 1 for probes in check.rounds)
            before = trial.served.model.merged_requests() if concurrent else None
            for probes in check.rounds:
                requests = [probe.inputs for probe in probes]
                trial.send(
                    check.name, tally, requests, [expected[id(p)] for p in probes], concurrent
                )
                advance(len(probes))
            if concurrent:
                results.append(_concurrency_result(check, tally, trial, before, notes))
            else:
                results.append(tally.result(check.name, check.about))
    return results


def _concurrency_result(
    check: ProbeCheck, tally: Tally, trial: Trial, before: int | None, notes: list[str]
) -> Json:
    model = trial.served.model
    after = model.merged_requests()
    merged = None if before is None or after is None else max(after - before, 0)
    if merged:
        return tally.result(check.name, f"{check.about}; {merged} were merged", merged=merged)
    if merged is None:
        why = "The server gives no statistics, so it is unknown whether any requests were merged."
    elif any("dynamic_batching" in config for config in model.member_configs()):
        why = "The batcher merged none of the concurrent requests, so merging is untested."
    else:
        why = "The model has no dynamic batching, so no requests were merged."
    notes.append(why)
    return tally.result(check.name, f"{check.about}. {why}", merged=merged)
