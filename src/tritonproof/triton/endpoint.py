"""Turn a URL and a spec's server settings into an address with credentials."""

import base64
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tritonproof.errors import InputError
from tritonproof.spec.servers import ConnectionSpec

_SCHEMES = {
    "grpc": ("grpc", False, 8001),
    "grpcs": ("grpc", True, 443),
    "http": ("http", False, 8000),
    "https": ("http", True, 443),
}


@dataclass(frozen=True)
class Endpoint:
    """The protocol and address of a server, with the TLS files and headers that it needs."""

    protocol: str
    host: str
    port: int
    secure: bool = False
    path: str = ""
    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    # The name on the server's certificate, if that is not the host.
    server_name: str | None = None
    # What the flags for this server's settings start with, for messages.
    flag_prefix: str = ""
    # The Unix socket on which a server of ours listens in place of the port.
    socket: Path | None = None

    @property
    def address(self) -> str:
        if self.socket and self.protocol == "grpc":
            return f"unix:{self.socket}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        return self.host in ("127.0.0.1", "localhost", "::1")

    @property
    def url(self) -> str:
        """Return the URL without credentials, so that it is safe to print."""
        scheme = f"{self.protocol}s" if self.secure else self.protocol
        return f"{scheme}://{self.address}{self.path}"

    def redact(self, text: str) -> str:
        """Hide the values of the headers in `text`, since a proxy may echo them in an error."""
        for value in self.headers.values():
            for secret in (value, value.rpartition(" ")[2]):
                if len(secret) >= 6:
                    text = text.replace(secret, "***")
        return text


def parse_url(url: str, server: ConnectionSpec, flag_prefix: str = "") -> Endpoint:
    """Return the endpoint for a URL, or raise InputError if it or its settings cannot be used."""
    malformed = InputError(
        "Cannot read the URL. Write it as grpc://host:8001, grpcs://, http:// or https://, "
        "with no query."
    )
    try:
        parts = urlsplit(url if "://" in url else f"{getattr(server, 'protocol', 'grpc')}://{url}")
        port = parts.port
    except ValueError:
        raise malformed from None
    if parts.scheme not in _SCHEMES or not parts.hostname or parts.query:
        raise malformed
    protocol, secure, default_port = _SCHEMES[parts.scheme]
    tls = server.tls
    files = [file for file in (tls.ca, tls.certificate, tls.key) if file]
    if files and not secure and "://" in url:
        raise InputError(f"TLS files were given for a {protocol}:// URL. Use {protocol}s://.")
    if bool(tls.certificate) != bool(tls.key):
        raise InputError(
            f"A client certificate needs both --{flag_prefix}tls-certificate and "
            f"--{flag_prefix}tls-key."
        )
    for file in files:
        if not file.is_file():
            raise InputError(f"The TLS file {file} does not exist. Check the path.")

    headers = {
        name.lower(): _header_value(name, value.get_secret_value())
        for name, value in server.headers.items()
    }
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    return Endpoint(
        protocol,
        parts.hostname,
        port or default_port,
        secure or bool(files),
        parts.path.rstrip("/"),
        tls.ca,
        tls.certificate,
        tls.key,
        headers,
        tls.server_name,
        flag_prefix,
    )


def _header_value(name: str, template: str) -> str:
    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"A header needs the environment variable {match[1]}. Set it.")
        return os.environ[match[1]]

    value = re.sub(r"\$\{(\w+)\}", variable, template).strip()
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", name) or not re.fullmatch(r"[ -~]*", value):
        raise InputError("A header must be 'Name: value', in printable ASCII on one line.")
    return value
