"""The parts of a spec that say how to start a server, and how to connect to one."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, SecretStr

from tritonproof.spec.section import ModelName, Section, Text

PortNumber = Annotated[int, Field(ge=1, le=65535)]


class TlsSpec(Section):
    """The certificate files for a server that uses TLS."""

    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    # The name on the server's certificate, where the URL has an address in its place.
    server_name: Text | None = None


class ConnectionSpec(Section):
    """How to speak to one server that is already running."""

    tls: TlsSpec = TlsSpec()
    headers: dict[str, SecretStr] = Field(default_factory=dict)
    request_timeout: PositiveFloat = 120


class ServerSpec(ConnectionSpec):
    """How to start a managed Triton, or how to speak to a server that is already running."""

    launcher: Literal["embedded", "binary", "docker"] | None = None
    packages: tuple[str, ...] = ()
    binary: Path | None = None
    backend_directory: Path | None = None
    poplar_sdk: Path | None = None
    image: str | None = None
    gpus: Text | None = None
    shm_size: Text = "1g"
    arguments: tuple[str, ...] = ()
    # Leaves the APIs for model control, shared memory, trace and logging open to every user.
    unrestricted: bool = False
    also_load: tuple[ModelName, ...] = ()
    stand_in: dict[ModelName, Path] = Field(default_factory=dict)
    grpc_port: PortNumber | None = None
    http_port: PortNumber | None = None
    protocol: Literal["grpc", "http", "openai"] = "grpc"
    start_timeout: PositiveFloat = 300

    @property
    def chosen_launcher(self) -> str:
        """Return the launcher that was named, or the one that `binary` or `image` implies."""
        return self.launcher or (
            "binary" if self.binary else "docker" if self.image else "embedded"
        )
