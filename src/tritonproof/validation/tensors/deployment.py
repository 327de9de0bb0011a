"""Send rounds of tensor requests to a Triton model, under its own names or under a task's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from tritonproof.errors import InputError, QueueFull, RequestFailed, ServerError
from tritonproof.runners import Runner
from tritonproof.runners.binding import Binding, bind
from tritonproof.serving.server import Server
from tritonproof.spec import Spec
from tritonproof.tasks.base import Example, TensorTask
from tritonproof.tasks.codec import Codec
from tritonproof.tensors import Arrays
from tritonproof.triton.model import TritonModel
from tritonproof.triton.rollout import RolloutWatch
from tritonproof.validation.deployment import Round, attempt

Outcome = Arrays | RequestFailed


def _too_busy(refusal: Outcome) -> ServerError:
    return ServerError(f"Triton is too busy to validate: {refusal}. Try later.")


class TritonDeployment:
    """This is a model on a Triton server, which is spoken to in its own names."""

    def __init__(self, server: Server, name: str, version: int | None) -> None:
        self._watch = None if server.managed else RolloutWatch(server.client, name, version)
        self.model = TritonModel(server.client, name, version)
        self.version = self.model.version
        self.managed = server.managed
        self.description: Mapping[str, Any] = server.describe(self.model)

    def send(self, round: Round) -> list[Outcome]:
        """Return one outcome for each request, in order."""
        model = self.model
        requests = [self.outgoing(request) for request in round.requests]
        calls = [
            partial(model.run, r) if round.mode == "sync" else model.submit(r) for r in requests
        ]
        outcomes = [attempt(call) for call in calls]
        if self._watch and any(isinstance(outcome, RequestFailed) for outcome in outcomes):
            self._watch.require_unchanged()
        for index, request in enumerate(requests):
            # Shedding load is no fault of the model, so the request is sent again alone.
            if isinstance(outcomes[index], QueueFull):
                outcomes[index] = attempt(partial(model.run, request))
            if isinstance(outcomes[index], QueueFull):
                raise _too_busy(outcomes[index])
        return [self.incoming(outcome) for outcome in outcomes]

    def class_names(self, inputs: Arrays, output: str) -> dict[int, str]:
        """Return the server's names for the classes of one of its outputs, by their numbers."""
        request = self.outgoing(inputs)
        try:
            return self.model.class_names(request, output)
        except QueueFull as error:
            raise _too_busy(error) from error

    def outgoing(self, inputs: Arrays) -> Arrays:
        """Put a request into the server's names and types."""
        return inputs

    def incoming(self, outcome: Outcome) -> Outcome:
        """Put a response into the caller's names."""
        return outcome


class TensorDeployment(TritonDeployment):
    """This is a Triton model that is spoken to in a task's names.

    Binding the names raises SignatureMismatch when it is first needed.
    """

    def __init__(
        self, server: Server, name: str, spec: Spec, task: TensorTask, examples: Sequence[Example]
    ) -> None:
        super().__init__(server, name, spec.model_version)
        if self.model.config.get("model_transaction_policy", {}).get("decoupled"):
            raise InputError(f"'{name}' streams its responses, which this task cannot read.")
        if "sequence_batching" in self.model.config:
            raise InputError(f"'{name}' takes sequences, which this task cannot send.")
        self._spec = spec
        self._task = task
        self._examples = examples

    @cached_property
    def binding(self) -> Binding:
        """The deployment's tensor for each of the task's."""
        signature = self.model.signature
        name_map = self._spec.name_map
        return bind(*self._task.ports(signature, name_map), signature, name_map)

    @cached_property
    def codec(self) -> Codec:
        """The codec that suits this deployment's signature."""
        return self._task.codec(self.binding, self._examples)

    def outgoing(self, inputs: Arrays) -> Arrays:
        return self.binding.outgoing(inputs)

    def incoming(self, outcome: Outcome) -> Outcome:
        return outcome if isinstance(outcome, RequestFailed) else self.binding.incoming(outcome)

    def run(self, inputs: Arrays) -> Arrays:
        """Send one request, and raise RequestFailed if it fails."""
        [outcome] = self.send(Round([inputs]))
        if isinstance(outcome, RequestFailed):
            raise outcome
        return outcome


@dataclass(frozen=True)
class InProcess:
    """This puts a runner in the place of a deployment, for experiments on a model's files."""

    runner: Runner

    def send(self, round: Round) -> list[Outcome]:
        return [attempt(partial(self.runner.run, request)) for request in round.requests]
