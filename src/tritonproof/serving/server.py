"""Gives access to a running server, whoever started it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path

from tritonproof.core.deployment import ScriptLines
from tritonproof.errors import RequestFailed
from tritonproof.spec.servers import ConnectionSpec
from tritonproof.triton import connect
from tritonproof.triton.client import Client, Json, unreachable
from tritonproof.triton.endpoint import parse_url


class Server(ABC):
    """A server that someone else runs, which is only read from and sent inference.

    A managed server extends this with loading, resetting and a log.
    """

    managed = False
    launcher_name = "remote"
    # The folder that it serves, if we started it.
    repository: Path | None = None

    def __init__(self) -> None:
        # The versions of the libraries that it is known to run models with.
        self.libraries: dict[str, str] = {}
        self.notes: list[str] = []

    @property
    @abstractmethod
    def url(self) -> str:
        """The server's address, with no credentials."""

    def load(self, name: str, version: int | None = None) -> None:  # noqa: B027 (optional)
        """Load a model or raise LoadRefused, if the server is ours to control."""

    def counting_lines(self, name: str) -> AbstractContextManager[ScriptLines | None]:
        """Count the lines that a model's scripts run, if the server is ours to look into."""
        return nullcontext()

    def over_other_protocol(self) -> AbstractContextManager["Server | None"]:
        """Connect over HTTP in place of gRPC or the reverse, if we know where it listens."""
        return nullcontext()

    def reset(self, name: str) -> bool:
        """Clear any state that the model has gathered, and say whether that could be done."""
        return False

    def log_tail(self) -> str:
        """Return the end of the server's log, if it is ours to read."""
        return ""

    def require_no_limit(self, error: RequestFailed) -> None:  # noqa: B027 (optional)
        """Raise EnvironmentProblem if a request failed for something that this server lacks."""


class InferenceServer(Server):
    """A server that speaks KServe's inference protocol, as Triton does."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self.client = client
        self._metadata: Json | None = None
        # What a report says of each backend, by its name.
        self.backends: dict[str, str] = {}

    @property
    def url(self) -> str:
        return self.client.endpoint.url

    def metadata(self) -> Json:
        """Return the server's name, version and extensions. It is asked only once."""
        if self._metadata is None:
            self._metadata = self.client.server_metadata()
        return self._metadata


@contextmanager
def attach(url: str, spec: ConnectionSpec, flag_prefix: str = "") -> Iterator[InferenceServer]:
    """Connect to a running Triton, and fail early if nothing answers."""
    endpoint = parse_url(url, spec, flag_prefix)
    with closing(connect(endpoint, spec.request_timeout)) as client:
        server = InferenceServer(client)
        try:
            server.metadata()
        except RequestFailed as error:
            raise unreachable(endpoint, str(error)) from error
        yield server
