"""Send requests, and account for every one of them."""

from collections.abc import Callable, Sequence
from functools import partial

from tritonproof.errors import QueueFull, RequestFailed, ServerError
from tritonproof.runners.binding import Binding
from tritonproof.tensors import Arrays
from tritonproof.triton.model import TritonModel

Outcome = Arrays | RequestFailed


def attempt(call: Callable[[], Arrays]) -> Outcome:
    try:
        return call()
    except RequestFailed as error:
        return error


def exchange(model: TritonModel, requests: Sequence[Arrays], asynchronous: bool) -> list[Outcome]:
    """One outcome for each request, in order. Asynchronous ones are all in flight together."""
    calls = [model.submit(each) if asynchronous else partial(model.run, each) for each in requests]
    outcomes = [attempt(call) for call in calls]
    for index, request in enumerate(requests):
        # Shedding load is no fault of the model, so the request is sent again alone.
        if isinstance(outcomes[index], QueueFull):
            outcomes[index] = attempt(partial(model.run, request))
        if isinstance(outcomes[index], QueueFull):
            raise ServerError(f"Triton is too busy to validate: {outcomes[index]}. Try it later.")
    return outcomes


class ServedModel:
    """A model on the server, spoken to in the task's names."""

    def __init__(self, model: TritonModel, binding: Binding) -> None:
        self.model = model
        self.binding = binding

    def send(self, requests: Sequence[Arrays], asynchronous: bool) -> list[Outcome]:
        outgoing = [self.binding.outgoing(request) for request in requests]
        return [self.incoming(outcome) for outcome in exchange(self.model, outgoing, asynchronous)]

    def incoming(self, outcome: Outcome) -> Outcome:
        return outcome if isinstance(outcome, RequestFailed) else self.binding.incoming(outcome)

    def run(self, inputs: Arrays) -> Arrays:
        [outcome] = self.send([inputs], asynchronous=False)
        if isinstance(outcome, RequestFailed):
            raise outcome
        return outcome
