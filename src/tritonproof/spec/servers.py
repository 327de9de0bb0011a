"""The parts of a spec that say how to start a server, and how to connect to one."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, SecretStr

from tritonproof.spec.section import ModelName, Section, Text

PortNumber = Annotated[int, Field(ge=1, le=65535)]


class TlsSpec(Section):
    """The certificate files for a server that uses TLS."""

    ca: Path | None = None
    """The certificates to trust."""
    certificate: Path | None = None
    """The client's own certificate."""
    key: Path | None = None
    """Its private key."""
    server_name: Text | None = None
    """The name on the server's certificate, where the URL has an address in its place."""


class ConnectionSpec(Section):
    """How to speak to one server that is already running."""

    tls: TlsSpec = TlsSpec()
    """The files for a `url` that uses TLS."""
    headers: dict[str, SecretStr] = Field(default_factory=dict)
    """Sent with every request to a `url`. `${NAME}` in a value reads the environment."""
    request_timeout: PositiveFloat = 120
    """The seconds that one request may take."""


class ServerSpec(ConnectionSpec):
    """How to start a managed Triton, or how to speak to a server that is already running."""

    launcher: Literal["embedded", "binary", "docker"] | None = None
    """How Triton is started. `binary` and `image` each imply theirs, and the default is
    embedded."""
    packages: tuple[str, ...] = ()
    """Packages for Python-backend models."""
    binary: Path | None = None
    """Your own program, by default the `tritonserver` on `PATH`."""
    backend_directory: Path | None = None
    """The folder of that program's backends."""
    poplar_sdk: Path | None = None
    """The SDK that holds the Poplar backend, by default the enabled one."""
    image: str | None = None
    """The image of the container."""
    gpus: Text | None = None
    """The container's GPUs: `all`, or ids such as `0,1`."""
    shm_size: Text = "1g"
    """The container's shared memory."""
    arguments: tuple[str, ...] = ()
    """More flags for `tritonserver`."""
    unrestricted: bool = False
    """Leave the APIs for model control, shared memory, trace and logging open to every user."""
    also_load: tuple[ModelName, ...] = ()
    """Other models that the target calls."""
    stand_in: dict[ModelName, Path] = Field(default_factory=dict)
    """For a model's name, the ONNX file that runs in its place. It may also be a top-level key."""
    grpc_port: PortNumber | None = None
    """The gRPC port on loopback, by default a free one."""
    http_port: PortNumber | None = None
    """The HTTP port. Only `serve` opens the unused protocol's port unasked."""
    protocol: Literal["grpc", "http", "openai"] = "grpc"
    """What is spoken, unless the URL says. `openai` is only for a `url`."""
    start_timeout: PositiveFloat = 300
    """The seconds that starting, or loading a model, may take."""

    @property
    def chosen_launcher(self) -> str:
        """Return the launcher that was named, or the one that `binary` or `image` implies."""
        return self.launcher or (
            "binary" if self.binary else "docker" if self.image else "embedded"
        )
