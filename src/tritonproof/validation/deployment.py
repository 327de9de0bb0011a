"""The deployment on trial, and the rounds of requests that it is sent."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeVar

from tritonproof.errors import RequestFailed
from tritonproof.spec import Spec
from tritonproof.spec.locations import is_url

Answer = TypeVar("Answer")
Mode = Literal["sync", "async", "concurrent", "unfinished"]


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
    """Anything that answers requests: a deployment, or its files run in process."""

    def send(self, round: Round) -> list[Any]:
        """Return the answer to each request in order, or the RequestFailed in its place."""


class Deployment(Sender, Protocol):
    """A model on a server."""

    @property
    def version(self) -> int | None:
        """The version that answers, if the server has versions."""

    @property
    def description(self) -> Mapping[str, Any]:
        """What the report says of the server."""


@dataclass(frozen=True)
class ProbeLimits:
    """How hard the probes may press the server."""

    in_flight: int
    # The most tokens in one request.
    tokens: int

    @classmethod
    def of(cls, spec: Spec) -> "ProbeLimits":
        """Return gentle limits for a server behind a URL, since that may be production."""
        if spec.concurrency:
            return cls(spec.concurrency, FULL_LOAD.tokens)
        if spec.url:
            return GENTLE_LOAD
        # A server that is the reference gets the same requests, one at a time.
        return replace(FULL_LOAD, tokens=GENTLE_LOAD.tokens) if is_url(spec.model) else FULL_LOAD


FULL_LOAD = ProbeLimits(in_flight=32, tokens=16_384)
GENTLE_LOAD = ProbeLimits(in_flight=4, tokens=2048)


def attempt(call: Callable[[], Answer]) -> Answer | RequestFailed:
    """Return what the call returns, or the RequestFailed that it raises."""
    try:
        return call()
    except RequestFailed as error:
        return error
