"""Builds and measures the benchmark's requests for a model that generates text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tritonproof.benchmark.streaming import StreamingLoad
from tritonproof.benchmark.sweep import Inspect, Sweep, batch_sizes
from tritonproof.benchmark.workload import Requests, Workload
from tritonproof.core.deployment import Deployment, TextConnection
from tritonproof.core.generation import GenerationRequest
from tritonproof.core.results import CheckResult
from tritonproof.plan import Plan
from tritonproof.tasks.generation.prompts import PromptTask
from tritonproof.tensors import Capacity
from tritonproof.validation.generation.scripts import connect_generator

_PAYLOADS = 4
_MAX_ROWS = 64


class GenerationWorkload(Workload):
    """Streams greedy continuations of the first few prompts."""

    plan: Plan

    @property
    def task(self) -> PromptTask:
        """The plan's task."""
        assert isinstance(self.plan.judge.task, PromptTask)
        return self.plan.judge.task

    def connect(self, deployment: Deployment) -> tuple[TextConnection, TextConnection]:
        connection = connect_generator(deployment, self.task.defaults)
        return connection, connection

    def requests(self, client: TextConnection) -> Requests:
        examples: Sequence[Any] = self.plan.examples[: _PAYLOADS * _MAX_ROWS]
        prompts = [example.prompt for example in examples]
        streamed = replace(self.task.greedy, stream=True)

        def request(number: int, rows: int) -> GenerationRequest:
            picks = range(number * rows, (number + 1) * rows)
            return GenerationRequest(tuple(prompts[n % len(prompts)] for n in picks), streamed)

        sizes = batch_sizes(self.spec.benchmark, Capacity(_MAX_ROWS))
        return {rows: [request(number, rows) for number in range(_PAYLOADS)] for rows in sizes}

    def load_source(self, client: Any, requests: list[Any], keep: bool = False) -> StreamingLoad:
        prompts = [request.prompts for request in requests]
        return StreamingLoad(client.generator, prompts, self.task.greedy, self.spec)

    def measure(
        self, client: TextConnection, requests: Requests, inspect: Inspect | None = None
    ) -> list[CheckResult]:
        settings = self.spec.benchmark
        if "request_types" not in settings.model_fields_set:
            # Every request is a stream of its own, so the two types are the same thing here.
            settings = settings.model_copy(update={"request_types": ("sync",)})
        loads = {size: self.load_source(client, each) for size, each in requests.items()}
        return Sweep(settings, loads, self.baseline, inspect).run()
