"""`bench` for a generating model, whose texts under load are held to the reference."""

from dataclasses import replace

from tritonproof.benchmark.level import Measurement
from tritonproof.benchmark.streaming import StreamingLoad
from tritonproof.benchmark.sweep import Inspect, batch_sizes
from tritonproof.benchmark.workload import Workload
from tritonproof.reports.report import Report, check_result
from tritonproof.runners.generation import Generator
from tritonproof.serving.server import Server
from tritonproof.tasks.generation.task import GenerationTask, PromptExample
from tritonproof.tensors import Capacity
from tritonproof.validation.generation.probes import Ask
from tritonproof.validation.generation.validator import GenerationValidator
from tritonproof.validation.reference import Reference
from tritonproof.validation.target import ValidationTarget

_PAYLOADS = 4
_MAX_ROWS = 64


def payloads(workload: Workload, rows: int) -> list[tuple[str, ...]]:
    prompts = [each.prompt for each in workload.examples if isinstance(each, PromptExample)]
    return [
        tuple(prompts[(n * rows + row) % len(prompts)] for row in range(rows))
        for n in range(_PAYLOADS)
    ]


def measure(
    workload: Workload, generator: Generator, report: Report, inspect: Inspect | None = None
) -> None:
    spec, task = workload.spec, workload.task
    assert isinstance(task, GenerationTask)
    settings = spec.benchmark
    if "request_types" not in settings.model_fields_set:
        # Every request is a stream of its own, so the two types are the same thing here.
        settings = settings.model_copy(update={"request_types": ("sync",)})
    greedy = replace(task.settings, temperature=0.0)
    loads = {
        n: StreamingLoad(generator, payloads(workload, n), greedy, spec)
        for n in batch_sizes(settings, Capacity(_MAX_ROWS))
    }
    workload.sweep(settings, loads, report, inspect)


class StreamingValidator(GenerationValidator):
    def __init__(self, subject: ValidationTarget, reference: Reference, workload: Workload) -> None:
        super().__init__(subject, reference)
        self._workload = workload

    def _compare(self, server: Server) -> None:
        trial, report = self._start_trial(server), self.report
        taken: list[tuple[int, Measurement]] = []
        measure(self._workload, self._generator, report, lambda *pair: taken.append(pair))
        for rows, measurement in taken:
            for payload, made in measurement.samples:
                ask = Ask(payloads(self._workload, rows)[payload], self._greedy)
                trial.seen += trial.rule("under-load", ask, made)
        searched = trial.seen if self._greedy.num_beams > 1 else []
        unsettled = sum(
            not self._settle_beams(
                trial.judge, each, self._oracle.generate(each.prompt, self._greedy)[0]
            )
            for each in searched
        )
        if unsettled:
            detail = (
                f"{unsettled} beam searches gave another text; `validate` can judge its quality"
            )
            report.checks.append(check_result("text", "inconclusive", detail))
            report.notes.append(f"{detail}.")
        covered = sum(measurement.covered for _, measurement in taken)
        report.checks.append(
            trial.result("under-load", f"the distinct texts among {covered:,} responses")
        )
        report.examples = len({each.prompt for each in trial.seen if each.findings})
        report.summary = f"{covered:,} responses under load match the reference"
        if self._precision == "int8":
            report.summary = (
                f"{covered:,} responses under load are well formed; int8 text is not compared"
            )
        report.notes.append(
            "This checks the benchmark's requests only. `validate` checks the model."
        )
        self._finish(trial, server)
