"""The workloads of models that take and give tensors."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tritonproof.benchmark import payloads
from tritonproof.benchmark.level import LoadGenerator, LoadTarget
from tritonproof.benchmark.sweep import Inspect, LoadSource, Sweep, batch_sizes
from tritonproof.benchmark.threaded import ThreadedLoad
from tritonproof.benchmark.workload import Requests, Workload
from tritonproof.core.binding import UNSTATED_MAX_ROWS, Binding
from tritonproof.core.deployment import Deployment, TensorConnection
from tritonproof.core.results import CheckResult
from tritonproof.core.rounds import Round, in_turn
from tritonproof.deployments.served import ModelConnection
from tritonproof.errors import InputError, RequestFailed, first_line
from tritonproof.plan import Plan
from tritonproof.tasks.base import TensorTask
from tritonproof.tasks.recorded import is_recorded
from tritonproof.tensors import Arrays, Capacity
from tritonproof.validation.checks import Check, ProbeCheck
from tritonproof.validation.tensors.checks import ConcurrencyCheck
from tritonproof.validation.tensors.client import TensorClient, open_client, require_readable
from tritonproof.validation.tensors.session import TensorSession

_OF_SEQUENCES = "Each sample is a whole sequence. Queue and compute times are those of one step."


class SignatureWorkload(Workload):
    """For a model whose task is unknown. Its requests are made up from its signature."""

    def connect(self, deployment: Deployment) -> tuple[TensorConnection, Any]:
        connection = deployment.connect_tensors()
        return connection, connection

    def requests(self, client: Any) -> Requests:
        signature = client.signature
        settings = self.spec.benchmark
        free = UNSTATED_MAX_ROWS if payloads.has_batch_axis(signature) else 1
        requests = {
            size: payloads.from_signature(signature, size, settings.length, self.spec.seed)
            for size in batch_sizes(settings, Capacity(signature.max_batch_size or free))
        }
        # A signature does not say whether BYTES hold text, a picture or anything else.
        if any(info.datatype == "BYTES" for info in signature.inputs):
            [outcome] = client.send(Round(requests[min(requests)]))
            if isinstance(outcome, RequestFailed):
                raise InputError(
                    f"'{client.name}' refuses made-up text: {first_line(outcome)}. Give recorded "
                    "requests as --data, or name its model with --reference."
                )
        return requests

    def load_source(self, client: Any, requests: list[Any], keep: bool = False) -> LoadSource:
        connection, binding = self._target(client)
        if isinstance(connection, ModelConnection):
            target = LoadTarget(connection.model, binding)
            return LoadGenerator(target, requests, self.spec, keep_responses=keep)
        plain = connection.for_load()

        def run(inputs: Arrays) -> Arrays:
            return (
                binding.incoming(plain.run(binding.outgoing(inputs)))
                if binding
                else plain.run(inputs)
            )

        return ThreadedLoad(run, requests, self.spec)

    def measure(
        self, client: Any, requests: Requests, inspect: Inspect | None = None
    ) -> list[CheckResult]:
        generators = {
            size: self.load_source(client, each, keep=inspect is not None)
            for size, each in requests.items()
        }
        first, *others = Sweep(self.spec.benchmark, generators, self.baseline, inspect).run()
        notes = (_OF_SEQUENCES,) if client.signature.has_steps else ()
        return [replace(first, notes=(*first.notes, *notes)), *others]

    def _target(self, client: Any) -> tuple[TensorConnection, Binding | None]:
        return client, None


class TensorWorkload(SignatureWorkload):
    """Sends a seeded draw from the task's examples."""

    plan: Plan

    def connect(self, deployment: Deployment) -> tuple[TensorConnection, TensorClient]:
        task = self.plan.judge.task
        assert isinstance(task, TensorTask)
        connection = deployment.connect_tensors(self.spec.concurrency, task.purpose)
        if self.plan.judge.opaque is None:
            require_readable(connection)
        return connection, open_client(self.plan.without_reference(), connection)

    def requests(self, client: TensorClient) -> Requests:
        codec = client.codec
        examples = self.plan.examples
        requests = {
            size: payloads.from_examples(codec, examples, size, self.spec.seed)
            for size in batch_sizes(self.spec.benchmark, codec.capacity)
        }
        if not (length := self.spec.benchmark.length):
            return requests
        if client.signature.has_steps:
            return {
                n: [payloads.with_steps(r, length) for r in each] for n, each in requests.items()
            }
        is_raw = any(info.datatype == "BYTES" for info in client.binding.inputs.values())
        if is_raw or is_recorded(examples):
            raise InputError(
                "--length cuts and pads tokens, and raw or recorded inputs are sent as they are. "
                "Leave it out, and give --data of the length that you want."
            )
        return requests

    def checks_at_rest(self, session: TensorSession, requests: Requests) -> Iterable[Check]:
        rounds = in_turn([request for each in requests.values() for request in each])
        yield ProbeCheck("at-rest", "the benchmark's requests, one at a time", rounds)
        # Real requests differ in length and are seldom merged, so merging needs probes of its own.
        yield ConcurrencyCheck(session)

    def _target(self, client: TensorClient) -> tuple[TensorConnection, Binding | None]:
        return client.connection, client.binding
