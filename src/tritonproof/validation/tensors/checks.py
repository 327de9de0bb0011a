"""The checks of tensor models that do more than send probes."""

from dataclasses import dataclass, replace

from tritonproof.reports.results import CheckResult
from tritonproof.reports.wording import counted
from tritonproof.triton.model import TritonModel
from tritonproof.validation.checks import Check, CheckContext, ProbeCheck


@dataclass
class ConcurrencyCheck(Check):
    """Sends bursts of requests, and asks Triton's statistics whether any were really merged."""

    probes: ProbeCheck
    model: TritonModel
    name: str = "concurrency"

    def run(self, context: CheckContext) -> CheckResult:
        if not self.probes.rounds:
            return replace(self.probes.run(context), untested=("concurrent requests",))
        before = self.model.merged_requests()
        result = self.probes.run(context)
        after = self.model.merged_requests()
        merged = None if before is None or after is None else max(after - before, 0)
        remark = f"{merged} were merged." if merged else self._why_none(merged)
        return replace(
            result,
            detail=f"{result.detail}. {remark}" if result.status == "pass" else result.detail,
            figures={**result.figures, "merged": merged},
            notes=() if merged else (remark,),
            untested=("merged requests",) if not merged and self._may_merge() else (),
        )

    def _may_merge(self) -> bool:
        configs = self.model.member_configs()
        return any("dynamic_batching" in c and c.get("max_batch_size", 0) > 1 for c in configs)

    def _why_none(self, merged: int | None) -> str:
        if merged is None:
            return "The server gives no statistics, so it is unknown whether requests were merged."
        if self._may_merge():
            return "The batcher merged none of the concurrent requests, so merging is untested."
        return "The model has no dynamic batching, or takes one row, so no requests were merged."


class DataCheck(Check):
    """Sends the user's examples, and adds both sides' metrics to the report."""

    name = "data"

    def run(self, context: CheckContext) -> CheckResult:
        tally = context.data.tallies[self.name]
        examples = counted(len(context.session.examples), "example")
        ways = "sync and async" if tally.compared > 1 else "sync"
        result = tally.result(self.name, f"{examples}, sent {ways}", context.session.unit)
        probes = context.log.total.compared - tally.compared
        headline = f"{examples} and {probes} probes match the reference"
        gaps = tuple(context.target.task.gaps_in(context.data.reference))
        return context.scores.added_to(replace(result, headline=headline, untested=gaps))
