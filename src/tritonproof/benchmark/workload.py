"""What a benchmark sends, and the run of all its levels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tritonproof.benchmark import gates, payloads
from tritonproof.benchmark.level import LoadGenerator
from tritonproof.benchmark.sweep import Inspect, LoadSource, Sweep, batch_sizes
from tritonproof.reports.report import Report
from tritonproof.runners.binding import UNSTATED_MAX_ROWS, bind
from tritonproof.spec import Spec
from tritonproof.spec.fields import BenchmarkSpec
from tritonproof.tasks.base import Codec, Example, Task, TensorTask
from tritonproof.tensors import Arrays, Capacity
from tritonproof.triton.model import TritonModel


@dataclass(frozen=True)
class Workload:
    """Without a task, requests are made up from the signature."""

    spec: Spec
    task: Task | None
    examples: Sequence[Example]
    baseline: gates.Baseline | None

    def requests(self, model: TritonModel) -> dict[int, list[Arrays]]:
        """By batch size, in the server's names."""
        spec, signature = self.spec, model.signature
        if not isinstance(self.task, TensorTask):
            free = UNSTATED_MAX_ROWS if payloads.has_batch_axis(signature) else 1
            sizes = batch_sizes(spec.benchmark, Capacity(signature.max_batch_size or free))
            length = spec.benchmark.length
            return {n: payloads.from_signature(signature, n, length, spec.seed) for n in sizes}
        binding = bind(*self.task.ports(signature, spec.name_map), signature, spec.name_map)
        drawn = self.draw(self.task.codec(binding))
        return {size: [binding.outgoing(inputs) for inputs in each] for size, each in drawn.items()}

    def draw(self, codec: Codec) -> dict[int, list[Arrays]]:
        """By batch size, in the task's names."""
        sizes = batch_sizes(self.spec.benchmark, codec.capacity)
        return {n: payloads.from_examples(codec, self.examples, n, self.spec.seed) for n in sizes}

    def run(self, model: TritonModel, report: Report, inspect: Inspect | None = None) -> None:
        generators = {
            size: LoadGenerator(model, requests, self.spec, keep_responses=inspect is not None)
            for size, requests in self.requests(model).items()
        }
        self.sweep(self.spec.benchmark, generators, report, inspect)

    def sweep(
        self,
        settings: BenchmarkSpec,
        loads: Mapping[int, LoadSource],
        report: Report,
        inspect: Inspect | None,
    ) -> None:
        Sweep(settings, loads, self.baseline, inspect).run(report)
        missed = [check for check in report.checks if check["status"] == "fail"]
        for check in missed:
            if not report.diagnosis and (check.get("gate") or check["name"] == "errors"):
                reason = (
                    "It shows under load." if check["name"] == "errors" else "A gate was missed."
                )
                report.diagnosis = {
                    "stage": "serving",
                    "reason": reason,
                    "problem": check["detail"],
                }
