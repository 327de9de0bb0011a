"""Run a managed Triton on a repository, for `serve`."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from tritonproof.errors import EnvironmentProblem, InputError, LoadRefused, TritonproofError
from tritonproof.model_repository.backends import chosen_backend
from tritonproof.model_repository.layout import ModelFolder, top_models
from tritonproof.model_repository.mirror import Mirror
from tritonproof.model_repository.origins import shown
from tritonproof.model_repository.storage import mirror_at, open_repository
from tritonproof.progress import log
from tritonproof.serving.access import EXPLICIT, POLLING
from tritonproof.serving.launch import LOOPBACK
from tritonproof.serving.launchers import launcher_for
from tritonproof.serving.managed import ManagedServer
from tritonproof.spec import Spec

_SECONDS_BETWEEN_LISTINGS = 2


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
    root = open_repository(spec.repository)
    wanted = [ModelFolder.existing(root, name).name for name in names] or top_models(root)
    if poll and names:
        raise InputError("A polling Triton serves the whole repository. Leave the names out.")
    if not wanted and not poll:
        raise InputError(f"{shown(root)} holds no model. Export one, or check --repository.")
    mode = POLLING if poll else EXPLICIT
    launcher = launcher_for(spec.server)
    if poll:
        if spec.server.stand_in:
            raise InputError("A polling Triton serves the repository itself. Leave --stand-in out.")
        for folder in (ModelFolder(root, name) for name in wanted):
            launcher.provide(chosen_backend(folder.config(), folder))
    mirror = mirror_at(root) if poll else None
    with (
        _following(mirror) if mirror else nullcontext(),
        ManagedServer.start(launcher, root, spec.server, mode, both_ports=True) as server,
    ):
        loaded = [
            n for n in wanted if (_polled(server, n) if poll else _loads(server, n, bool(names)))
        ]
        if not loaded and not poll:
            raise LoadRefused(
                f"Triton loaded no model from {shown(root)}. Run `tritonproof repo lint`."
            )
        ports = server.ports
        yield (
            RunningServer(f"{LOOPBACK}:{ports.grpc}", f"{LOOPBACK}:{ports.http}", tuple(loaded)),
            server,
        )


@contextmanager
def _following(mirror: Mirror) -> Iterator[None]:
    """Keep the copy of a bucket up to date. Through an outage, what it holds stays served."""
    done = threading.Event()

    def follow() -> None:
        failing = False
        while not done.wait(_SECONDS_BETWEEN_LISTINGS):
            try:
                mirror.refresh(with_served_files=True)
                failing = False
            except (TritonproofError, OSError) as error:
                if not failing:
                    log.warning("Taking up no new versions for now. %s", error)
                failing = True

    mirror.refresh(with_served_files=True)
    threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        done.set()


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
