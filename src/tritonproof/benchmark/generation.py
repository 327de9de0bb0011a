"""Builds and measures the benchmark's requests for a model that generates text."""

from dataclasses import replace
from typing import Any

from tritonproof.benchmark.streaming import StreamingLoad
from tritonproof.benchmark.sweep import Inspect, Sweep, batch_sizes
from tritonproof.benchmark.workload import Requests, Workload
from tritonproof.reports.results import CheckResult
from tritonproof.serving.server import Server
from tritonproof.tensors import Capacity
from tritonproof.validation.generation.deployment import GenerationDeployment, GenerationRequest

_PAYLOADS = 4
_MAX_ROWS = 64


class GenerationWorkload(Workload):
    """Streams greedy continuations of the first few prompts."""

    def connect(self, server: Server) -> GenerationDeployment:
        version = self.spec.model_version
        return GenerationDeployment.on(server, self.name, version, self.task.defaults)

    def requests(self, deployment: GenerationDeployment) -> Requests:
        prompts = [example.prompt for example in self.examples[: _PAYLOADS * _MAX_ROWS]]
        streamed = replace(self.task.greedy, stream=True)

        def request(number: int, rows: int) -> GenerationRequest:
            picks = range(number * rows, (number + 1) * rows)
            return GenerationRequest(tuple(prompts[n % len(prompts)] for n in picks), streamed)

        sizes = batch_sizes(self.spec.benchmark, Capacity(_MAX_ROWS))
        return {rows: [request(number, rows) for number in range(_PAYLOADS)] for rows in sizes}

    def load_source(
        self, deployment: Any, requests: list[Any], keep: bool = False
    ) -> StreamingLoad:
        prompts = [request.prompts for request in requests]
        return StreamingLoad(deployment.generator, prompts, self.task.greedy, self.spec)

    def measure(
        self, deployment: GenerationDeployment, requests: Requests, inspect: Inspect | None = None
    ) -> list[CheckResult]:
        settings = self.spec.benchmark
        if "request_types" not in settings.model_fields_set:
            # Every request is a stream of its own, so the two types are the same thing here.
            settings = settings.model_copy(update={"request_types": ("sync",)})
        loads = {size: self.load_source(deployment, each) for size, each in requests.items()}
        return Sweep(settings, loads, self.baseline, inspect).run()
