"""Get a server for a spec. To add a launcher, write its module and list it in `LAUNCHERS`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module

from tritonproof.errors import InputError
from tritonproof.model_repository.storage import local_root
from tritonproof.progress import log
from tritonproof.serving import openai
from tritonproof.serving.launch import Launcher
from tritonproof.serving.managed import ManagedServer
from tritonproof.serving.server import Server, attach
from tritonproof.spec import ServerSpec, Spec
from tritonproof.spec.locations import Location

OpenServer = Callable[[], AbstractContextManager[Server]]

LAUNCHERS = {
    "embedded": "tritonproof.serving.embedded",
    "binary": "tritonproof.serving.binary",
    "docker": "tritonproof.serving.container",
}


def launcher_for(server: ServerSpec) -> Launcher:
    """Return the launcher that the spec chooses, ready to start a server."""
    if server.protocol == "openai":
        raise InputError("--protocol openai is for a running server. Give its --url.")
    return import_module(LAUNCHERS[server.chosen_launcher]).launcher(server)


def open_server(spec: Spec, repository: Location) -> AbstractContextManager[Server]:
    """Attach to the spec's URL, or else start a server on the repository for the `with` block.

    A repository in a bucket is served as `open_repository` last read it.
    """
    if spec.url and spec.server.stand_in:
        raise InputError("A running server is never changed. Leave out --stand-in or --url.")
    if spec.url:
        return (openai.attach if spec.server.protocol == "openai" else attach)(
            spec.url, spec.server
        )
    launcher = launcher_for(spec.server)
    log.info("Starting Triton (%s)", launcher.name)
    return ManagedServer.start(launcher, local_root(repository), spec.server)
