"""The workloads of models that take and give tensors."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tritonproof.benchmark import payloads
from tritonproof.benchmark.level import LoadGenerator
from tritonproof.benchmark.sweep import Inspect, Sweep, batch_sizes
from tritonproof.benchmark.workload import Requests, Workload
from tritonproof.errors import InputError, RequestFailed, first_line
from tritonproof.reports.results import CheckResult
from tritonproof.runners.binding import UNSTATED_MAX_ROWS
from tritonproof.serving.server import Server
from tritonproof.tasks.recorded import is_recorded
from tritonproof.tensors import Capacity
from tritonproof.validation.checks import Check, ProbeCheck
from tritonproof.validation.deployment import Round, in_turn
from tritonproof.validation.tensors.deployment import TensorDeployment, TritonDeployment

if TYPE_CHECKING:
    from tritonproof.validation.tensors.session import TensorSession

_OF_SEQUENCES = "Each sample is a whole sequence. Queue and compute times are those of one step."


class SignatureWorkload(Workload):
    """For a model whose task is unknown. Its requests are made up from its signature."""

    def connect(self, server: Server) -> TritonDeployment:
        return TritonDeployment(server, self.name, self.spec.model_version)

    def requests(self, deployment: Any) -> Requests:
        signature = deployment.model.signature
        settings = self.spec.benchmark
        free = UNSTATED_MAX_ROWS if payloads.has_batch_axis(signature) else 1
        requests = {
            size: payloads.from_signature(signature, size, settings.length, self.spec.seed)
            for size in batch_sizes(settings, Capacity(signature.max_batch_size or free))
        }
        # A signature does not say whether BYTES hold text, a picture or anything else.
        if any(info.datatype == "BYTES" for info in signature.inputs):
            [outcome] = deployment.send(Round(requests[min(requests)]))
            if isinstance(outcome, RequestFailed):
                raise InputError(
                    f"'{self.name}' refuses made-up text: {first_line(outcome)}. Give recorded "
                    "requests as --data, or name its model with --reference."
                )
        return requests

    def load_source(
        self, deployment: Any, requests: list[Any], keep: bool = False
    ) -> LoadGenerator:
        return LoadGenerator(deployment, requests, self.spec, keep_responses=keep)

    def measure(
        self, deployment: Any, requests: Requests, inspect: Inspect | None = None
    ) -> list[CheckResult]:
        generators = {
            size: self.load_source(deployment, each, keep=inspect is not None)
            for size, each in requests.items()
        }
        first, *others = Sweep(self.spec.benchmark, generators, self.baseline, inspect).run()
        notes = (_OF_SEQUENCES,) if deployment.model.signature.has_steps else ()
        return [replace(first, notes=(*first.notes, *notes)), *others]


class TensorWorkload(SignatureWorkload):
    """Sends a seeded draw from the task's examples."""

    def connect(self, server: Server) -> TensorDeployment:
        return TensorDeployment(server, self.name, self.spec, self.task, self.examples)

    def requests(self, deployment: TensorDeployment) -> Requests:
        codec = deployment.codec
        requests = {
            size: payloads.from_examples(codec, self.examples, size, self.spec.seed)
            for size in batch_sizes(self.spec.benchmark, codec.capacity)
        }
        if not (length := self.spec.benchmark.length):
            return requests
        if deployment.model.signature.has_steps:
            return {
                n: [payloads.with_steps(r, length) for r in each] for n, each in requests.items()
            }
        is_raw = any(info.datatype == "BYTES" for info in deployment.binding.inputs.values())
        if is_raw or is_recorded(self.examples):
            raise InputError(
                "--length cuts and pads tokens, and raw or recorded inputs are sent as they are. "
                "Leave it out, and give --data of the length that you want."
            )
        return requests

    def checks_at_rest(self, session: "TensorSession", requests: Requests) -> Iterable[Check]:
        rounds = in_turn([request for each in requests.values() for request in each])
        yield ProbeCheck("at-rest", "the benchmark's requests, one at a time", rounds)
        # Real requests differ in length and are seldom merged, so merging needs probes of its own.
        yield session.concurrency_check
