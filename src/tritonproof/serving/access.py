"""Start a Triton so that other users of the machine can send it inference, and nothing more.

Triton guards an API with a header, but takes that header's value only on its command line, which
every user can read. So on a port the APIs are closed to all. We load models over the protocol that
the run does not use, which listens on a private Unix socket. Where there is no such protocol,
Triton polls a private folder.
"""

from collections.abc import Collection
from dataclasses import replace

from tritonproof.serving.launch import GRPC_RESTRICTION, HTTP_RESTRICTION, Launch, Launcher
from tritonproof.spec import ServerSpec

# Models are loaded by request, so a broken neighbour cannot stop the server.
EXPLICIT = ("--model-control-mode=explicit",)
POLLING = ("--model-control-mode=poll", "--repository-poll-secs=1", "--exit-on-error=false")
# A folder in a server's run folder.
POLLED_REPOSITORY = "polled"

# With these a client could write files, or read and write shared memory, as our user.
_UNSAFE_APIS = ("trace", "logging", "shared-memory")
# Each asks for a header that cannot arrive. In HTTP a name ends at its first colon, and gRPC
# refuses a request with over 16 KiB of headers.
_RESTRICTIONS = {
    "http": (HTTP_RESTRICTION, "none:see-server.unrestricted=x"),
    "grpc": (GRPC_RESTRICTION, f"none-see-server.unrestricted={'x' * 17_000}"),
}


def can_close_apis(lacking: Collection[str]) -> bool:
    """Say whether a Triton that lacks these flags can close APIs on every protocol it speaks."""
    is_http_open = HTTP_RESTRICTION in lacking and "--http-port" not in lacking
    return GRPC_RESTRICTION not in lacking and not is_http_open


def private_protocol(launcher: Launcher, spec: ServerSpec) -> str | None:
    """Return the protocol that can be kept for loading models, if there is one."""
    if not launcher.is_native or launcher.lacking() or spec.unrestricted:
        return None
    if spec.protocol == "grpc":
        return None if spec.http_port else "http"
    return None if spec.grpc_port else "grpc"


def with_apis_closed(launch: Launch, lacking: Collection[str]) -> Launch:
    """Close what this release can, on each port. One that polls refuses to load by request."""
    apis = _UNSAFE_APIS if launch.polled_links else ("model-repository", *_UNSAFE_APIS)
    flags = [
        f"{flag}={','.join(apis)}:{header}"
        for protocol, (flag, header) in _RESTRICTIONS.items()
        if flag not in lacking and getattr(launch.ports, protocol)
    ]
    return replace(launch, arguments=(*launch.arguments, *flags))


def with_polled_links(launch: Launch) -> Launch:
    """Have the server poll an empty private folder, in place of the user's repository."""
    folder = launch.folder / POLLED_REPOSITORY
    folder.mkdir()
    arguments = (*(word for word in launch.arguments if word not in EXPLICIT), *POLLING)
    return replace(launch, polled_links=folder, arguments=arguments)
