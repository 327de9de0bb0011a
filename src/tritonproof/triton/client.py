"""What both protocols offer, and what their errors mean."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from tritonproof.errors import QueueFull, RequestFailed, ServerError, TritonproofError
from tritonproof.triton.endpoint import Endpoint
from tritonproof.triton.wire import WireTensor

Json = dict[str, Any]

_SHED = ("Exceeds maximum queue size", "Request timeout expired")
_SERVER_TROUBLE = (
    "Stub process",
    "is not at ready state",
    "Server not ready",
    "Server is stopping",
    "Request for unknown model",
    "shared memory pool",
    "Failed to allocate memory",
    "out of memory",
    "MemoryError",
)


@dataclass(frozen=True)
class Request:
    model: str
    # Empty for the version that the server chooses.
    version: str
    id: str
    inputs: tuple[WireTensor, ...]
    # Set if the batch was filled up: how many of its rows were asked for.
    rows: int | None = None


@dataclass(frozen=True)
class Response:
    id: str
    version: str
    outputs: tuple[WireTensor, ...]


class Client(Protocol):
    """Reads and infers. Nothing here can change a server. Lookups raise RequestFailed."""

    endpoint: Endpoint

    def server_metadata(self) -> Json: ...

    def model_metadata(self, model: str, version: str) -> Json: ...

    def model_config(self, model: str, version: str) -> Json: ...

    def model_statistics(self, model: str) -> list[Json]: ...

    def infer(self, request: Request) -> Response: ...

    def submit(self, request: Request) -> Callable[[], Response]:
        """Send without waiting. The result waits for the response to this very request."""

    def stream(self, request: Request) -> Iterator[Response]:
        """Every response of a decoupled model that takes and gives text."""

    def close(self) -> None: ...


def inference_error(message: str) -> TritonproofError:
    """Tell a model that cannot answer from a server that is in trouble."""
    if any(sign in message for sign in _SHED):
        return QueueFull(message)
    if any(sign in message for sign in _SERVER_TROUBLE):
        return ServerError(f"Triton failed during a request: {message}")
    return RequestFailed(message)


def unreachable(endpoint: Endpoint, reason: str) -> ServerError:
    return ServerError(
        f"No answer from the server at {endpoint.url}: {endpoint.redact(reason)}. "
        "Check that it is running, and the address, protocol and TLS settings."
    )


def refused(endpoint: Endpoint, reason: str) -> ServerError:
    return ServerError(
        f"{endpoint.url} refused access: {endpoint.redact(reason)}. Check the --header values."
    )


def timed_out(endpoint: Endpoint, seconds: float) -> ServerError:
    return ServerError(
        f"The server at {endpoint.url} gave no answer within {seconds:g} s. "
        "If the model is only slow, raise --request-timeout."
    )
