"""The rounds in which requests are sent, and what becomes of one that fails or is turned away."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import sleep
from typing import Any, Literal, Protocol, TypeVar

from tritonproof.core.runner import Runner
from tritonproof.errors import QueueFull, RequestFailed, ServerError
from tritonproof.tensors import Arrays

Answer = TypeVar("Answer")
Mode = Literal["sync", "async", "concurrent", "unfinished"]

# The seconds to wait before each new try of a request that a busy server turned away.
RETRY_PAUSES = (0.25, 0.5, 1.0, 2.0)


@dataclass(frozen=True)
class Round:
    """Requests that are sent and judged as one group."""

    requests: Sequence[Any]
    # "sync" and "async" requests wait for one another. "concurrent" ones share the server with
    # other requests, so its batcher may merge them.
    # An "unfinished" one holds sequences whose client goes away before their end.
    mode: Mode = "sync"
    # True if nothing shows that the deployment must take these. They are dropped if it does not.
    optional: bool = False
    # True for a guess at what the reference takes. Its refusal is no loss to the plan.
    is_guess: bool = False

    @classmethod
    def together(cls, requests: Sequence[Any]) -> "Round":
        """Return a round whose requests are all in flight at once."""
        return cls(requests, "concurrent" if len(requests) > 1 else "async")

    @property
    def concurrent(self) -> bool:
        return self.mode == "concurrent"


def in_turn(requests: Sequence[Any]) -> list[Round]:
    """Return a round for each request, so that each is sent and judged alone."""
    return [Round([request]) for request in requests]


class Sender(Protocol):
    """Anything that answers rounds: a served model, or its files run in process."""

    def send(self, round: Round) -> list[Any]:
        """Return the answer to each request in order, or the RequestFailed in its place."""


@dataclass(frozen=True)
class RunnerSender:
    """A runner that answers rounds, one request after another."""

    runner: Runner

    def send(self, round: Round) -> list[Arrays | RequestFailed]:
        return [attempt(partial(self.runner.run, request)) for request in round.requests]


def ask(sender: Sender, request: Any) -> Any:
    """Return the answer to one request, or raise the error that came in its place."""
    [outcome] = sender.send(Round([request]))
    if isinstance(outcome, RequestFailed):
        raise outcome
    return outcome


def attempt(call: Callable[[], Answer]) -> Answer | RequestFailed:
    """Return what the call returns, or the RequestFailed that it raises."""
    try:
        return call()
    except RequestFailed as error:
        return error


def patiently(call: Callable[[], Answer], who: str = "The server") -> Answer:
    """Make a request, and make it again while it is shed, which is no fault of the model."""
    for pause in RETRY_PAUSES:
        try:
            return call()
        except QueueFull:
            sleep(pause)
    try:
        return call()
    except QueueFull as error:
        raise ServerError(f"{who} is too busy to validate: {error}. Try later.") from error
