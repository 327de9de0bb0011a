"""What every launcher is given, and what it hands back."""

import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tritonproof.spec import ServerSpec

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Ports:
    grpc: int
    http: int

    @classmethod
    def choose(cls, server: ServerSpec) -> "Ports":
        with ExitStack() as sockets:

            def free() -> int:
                listener = sockets.enter_context(socket.socket())
                listener.bind((LOOPBACK, 0))
                return int(listener.getsockname()[1])

            return cls(server.grpc_port or free(), server.http_port or free())


@dataclass(frozen=True)
class Launch:
    repository: Path
    ports: Ports
    # A private folder that lasts as long as the server. Its name is the server's id.
    folder: Path
    arguments: tuple[str, ...]

    @property
    def id(self) -> str:
        return self.folder.name

    def native_arguments(self) -> list[str]:
        """For a server on this machine, which would otherwise listen on every interface."""
        ports = vars(self.ports).items()
        return [
            f"--model-repository={self.repository}",
            *(f"--{service}-port={port}" for service, port in ports),
            *(f"--{service}-address={LOOPBACK}" for service, _ in ports),
            # Its third port would be bound after the server already looks ready.
            "--allow-metrics=false",
            f"--backend-config=python,shm-region-prefix-name={self.id}_",
            *self.arguments,
        ]


@dataclass(frozen=True)
class Command:
    words: list[str]
    environment: dict[str, str]
    # Seconds between SIGTERM and SIGKILL. A native server has nothing to save.
    grace: float = 0


@dataclass(frozen=True)
class Launcher:
    name: str
    command: Callable[[Launch], Command]
    # What a report says of each backend that is not Triton's native one.
    backends: dict[str, str] = field(default_factory=dict)
    # Set only where it is known which ONNX Runtime serves, and that it does so on the CPU.
    onnxruntime: str | None = None
    # Takes the repository. The Triton that Graphcore builds has no HTTP.
    has_http: Callable[[Path], bool] = lambda _: True
