"""Run a managed Triton on a repository, for `serve`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tritonproof.errors import EnvironmentProblem, InputError, LoadRefused
from tritonproof.model_repository.layout import ModelFolder, top_models
from tritonproof.progress import log
from tritonproof.serving.launch import LOOPBACK
from tritonproof.serving.launchers import launcher_for
from tritonproof.serving.managed import EXPLICIT, POLLING, ManagedServer
from tritonproof.spec import Spec


@dataclass(frozen=True)
class RunningServer:
    """A running Triton. The addresses are `host:port`, as tritonclient takes them."""

    grpc_address: str
    http_address: str
    models: tuple[str, ...]


@contextmanager
def host(
    spec: Spec, names: Sequence[str], poll: bool
) -> Iterator[tuple[RunningServer, ManagedServer]]:
    """Serve the named models, or all that load, for the `with` block.

    With `poll`, Triton watches the repository and takes up new versions by itself.
    """
    root = spec.repository.absolute()
    wanted = [ModelFolder.existing(root, name).name for name in names] or top_models(root)
    if poll and names:
        raise InputError("A polling Triton serves the whole repository. Leave the names out.")
    if not wanted and not poll:
        raise InputError(f"{root} holds no model. Export one, or check --repository.")
    mode = POLLING if poll else EXPLICIT
    with ManagedServer.start(launcher_for(spec.server), root, spec.server, mode) as server:
        loaded = [
            n for n in wanted if (_polled(server, n) if poll else _loads(server, n, bool(names)))
        ]
        if not loaded and not poll:
            raise LoadRefused(f"Triton loaded no model from {root}. Run `tritonproof repo lint`.")
        ports = server.ports
        yield (
            RunningServer(f"{LOOPBACK}:{ports.grpc}", f"{LOOPBACK}:{ports.http}", tuple(loaded)),
            server,
        )


def _polled(server: ManagedServer, name: str) -> bool:
    ready = bool(server.ready_versions(name))
    if not ready:
        log.warning("Triton has not loaded '%s'. Run `tritonproof repo lint`.", name)
    return ready


def _loads(server: ManagedServer, name: str, required: bool) -> bool:
    try:
        server.load(name)
    except (LoadRefused, EnvironmentProblem) as error:
        if server.log.exit_status():
            raise
        message = f"Triton refused to load '{name}': {error}"
        if required:
            raise (LoadRefused(message) if isinstance(error, LoadRefused) else error) from None
        log.warning("%s", message)
        return False
    return True
