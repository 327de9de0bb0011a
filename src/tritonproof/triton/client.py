"""The interface that the gRPC and HTTP clients share, and the errors that they raise."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from tritonproof.errors import QueueFull, RequestFailed, ServerError, TritonproofError
from tritonproof.triton.config_fields import OUR_LIMIT
from tritonproof.triton.endpoint import Endpoint
from tritonproof.triton.wire import WireTensor

Json = dict[str, Any]

_SHED = ("Exceeds maximum queue size", "Request timeout expired")
_SERVER_TROUBLE = (
    OUR_LIMIT,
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
    """An inference request, with its inputs already encoded."""

    model: str
    # Empty for the version that the server chooses.
    version: str
    id: str
    inputs: tuple[WireTensor, ...]
    # Set if the batch was filled up: how many of its rows were asked for.
    rows: int | None = None
    # Set to use the classification extension: an output, and how many of its classes to rank.
    classify: tuple[str, int] | None = None
    # Set for a step of a sequence: its id, and whether it is the first and the last.
    sequence: tuple[int | str, bool, bool] | None = None
    # Whether HTTP must carry it as JSON, for a server with no extension for binary tensors.
    as_json: bool = False
    # The parameters that are the model's to read.
    own_parameters: Mapping[str, Any] = field(default_factory=dict)

    @property
    def parameters(self) -> dict[str, Any]:
        """The request's parameters, under the protocol's names."""
        names = ("sequence_id", "sequence_start", "sequence_end")
        return {**self.own_parameters, **dict(zip(names, self.sequence or (), strict=False))}

    def send(self, client: "Client") -> Any:
        """Send the request, and return what the model's `outputs` method decodes."""
        return client.infer(self)


@dataclass(frozen=True)
class Response:
    """An inference response, with the id of its request and the version that answered."""

    id: str
    version: str
    outputs: tuple[WireTensor, ...]


class Client(Protocol):
    """A connection that reads from a Triton and sends it inference, but never changes it.

    A lookup that the server refuses raises RequestFailed. An empty `version` leaves the choice to
    the server.
    """

    endpoint: Endpoint

    def server_metadata(self) -> Json:
        """Return the server's name, version and extensions."""

    def model_metadata(self, model: str, version: str) -> Json:
        """Return a model's versions, inputs and outputs."""

    def model_config(self, model: str, version: str) -> Json:
        """Return a model's config, as the server completed it."""

    def model_statistics(self, model: str) -> list[Json]:
        """Return the server's counters for each version of a model."""

    def infer(self, request: Request) -> Response:
        """Send a request, and wait for its response."""

    def submit(self, request: Request) -> Callable[[], Response]:
        """Send a request without waiting, and return a function that waits for its response."""

    def stream(self, request: Request) -> Iterator[Response]:
        """Yield every response of a decoupled model. Over HTTP it must give text."""

    def close(self) -> None:
        """Close the connection."""


def inference_error(message: str) -> TritonproofError:
    """Return the error for Triton's message, which blames the model, the queue or the server."""
    if any(sign in message for sign in _SHED):
        return QueueFull(message)
    if any(sign in message for sign in _SERVER_TROUBLE):
        return ServerError(f"Triton failed during a request: {message}")
    return RequestFailed(message)


def unreachable(endpoint: Endpoint, reason: str) -> ServerError:
    """Return the error for a server that cannot be reached."""
    return ServerError(
        f"No answer from the server at {endpoint.url}: {endpoint.redact(reason)}. "
        "Check that it is running, and the address, protocol and TLS settings."
    )


def refused(endpoint: Endpoint, reason: str) -> ServerError:
    """Return the error for a server that rejected the credentials."""
    return ServerError(
        f"{endpoint.url} refused access: {endpoint.redact(reason)}. "
        f"Check the --{endpoint.flag_prefix}header values."
    )


def timed_out(endpoint: Endpoint, seconds: float) -> ServerError:
    """Return the error for a server that gave no answer in time."""
    setting = "'reference_server.request_timeout'" if endpoint.flag_prefix else "--request-timeout"
    return ServerError(
        f"The server at {endpoint.url} gave no answer within {seconds:g} s. "
        f"If the model is only slow, raise {setting}."
    )
