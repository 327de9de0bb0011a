"""The types that describe one start of a server: what a launcher is given and what it returns."""

import socket
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tritonproof.progress import log
from tritonproof.serving.inside.supervisor import socket_folder
from tritonproof.spec import ServerSpec

LOOPBACK = "127.0.0.1"
GRPC_RESTRICTION = "--grpc-restricted-protocol"
HTTP_RESTRICTION = "--http-restricted-api"
# An old release lacks some of these, and so does a build with no HTTP or metrics.
_OPTIONAL_FLAGS = (
    *("--http-port", "--http-address", "--grpc-address", "--allow-metrics"),
    *(GRPC_RESTRICTION, HTTP_RESTRICTION),
)


@dataclass(frozen=True)
class Ports:
    """A server's loopback ports. A protocol with none listens on a private Unix socket."""

    grpc: int | None
    http: int | None

    @property
    def has_socket(self) -> bool:
        return None in (self.grpc, self.http)

    @classmethod
    def choose(cls, server: ServerSpec) -> "Ports":
        """Return the ports that the spec fixes, and free ones for those that it does not."""
        with ExitStack() as sockets:

            def free() -> int:
                listener = sockets.enter_context(socket.socket())
                listener.bind((LOOPBACK, 0))
                return int(listener.getsockname()[1])

            return cls(server.grpc_port or free(), server.http_port or free())


@dataclass(frozen=True)
class Launch:
    """One attempt to start a server on a repository."""

    repository: Path
    ports: Ports
    # A private folder that lasts as long as the server. Its name is the server's id.
    folder: Path
    arguments: tuple[str, ...]
    # A folder of links to models, which the server reads in place of `repository`.
    polled_links: Path | None = None

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def repository_flag(self) -> str:
        return f"--model-repository={self.polled_links or self.repository}"

    def native_arguments(self, lacking: Collection[str] = ()) -> list[str]:
        """Return the flags for a server on this machine's network, but for those in `lacking`.

        Without them, Triton would listen on every interface.
        """
        words = [self.repository_flag]
        for protocol, port in vars(self.ports).items():
            # gRPC adds the port to the socket's name, and HTTP ignores it.
            address = LOOPBACK if port else f"unix:{socket_folder(self.id) / protocol}"
            words += [f"--{protocol}-port={port or 1}", f"--{protocol}-address={address}"]
        words += [
            # Its third port would be bound after the server already looks ready.
            "--allow-metrics=false",
            f"--backend-config=python,shm-region-prefix-name={self.id}_",
            *self.arguments,
        ]
        return [word for word in words if word.partition("=")[0] not in lacking]


@dataclass(frozen=True)
class Command:
    """The process that the supervisor runs for a server."""

    words: list[str]
    environment: dict[str, str]
    # Seconds between SIGTERM and SIGKILL. A native server has nothing to save.
    grace: float = 0


@dataclass(frozen=True)
class Launcher:
    """One kind of managed server, which turns a launch into the command that starts it."""

    name: str
    command: Callable[[Launch], Command]
    # What a report says of each backend that is not Triton's native one.
    backends: dict[str, str] = field(default_factory=dict)
    # Set only where it is known which ONNX Runtime serves, and that it does so on the CPU.
    onnxruntime: str | None = None
    # Takes the repository. The Triton that Graphcore builds has no HTTP.
    has_http: Callable[[Path], bool] = lambda _: True
    # Gives the optional flags that this Triton does not have.
    lacking: Callable[[], Collection[str]] = tuple
    # Whether it is a process of ours on this machine, and in no container.
    is_native: bool = True
    # Installs what the backend of that name needs, before a model of it is loaded.
    provide: Callable[[str | None], None] = lambda _: None


def lacking_flags(usage: str) -> set[str]:
    """Return the optional flags that a tritonserver's `--help` text does not list.

    It warns if that leaves the server listening on every interface.
    """
    if "--grpc-port" not in usage:
        return set()
    lacking = {flag for flag in _OPTIONAL_FLAGS if flag not in usage}
    if "--grpc-address" in lacking:
        log.warning("This Triton has no --grpc-address, so it listens on every interface")
    return lacking
