"""The one way to get a server. A launcher is one module and one line here."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path

from tritonproof.progress import log
from tritonproof.serving.launch import Launcher
from tritonproof.serving.managed import ManagedServer
from tritonproof.serving.server import Server, attach
from tritonproof.spec import ServerSpec, Spec

OpenServer = Callable[[], AbstractContextManager[Server]]

LAUNCHERS = {
    "embedded": "tritonproof.serving.embedded",
    "binary": "tritonproof.serving.binary",
    "docker": "tritonproof.serving.container",
}


def launcher_for(server: ServerSpec) -> Launcher:
    implied = "binary" if server.binary else "docker" if server.image else "embedded"
    return import_module(LAUNCHERS[server.launcher or implied]).launcher(server)


def open_server(spec: Spec, repository: Path) -> AbstractContextManager[Server]:
    if spec.url:
        return attach(spec.url, spec.server)
    launcher = launcher_for(spec.server)
    log.info("Starting Triton (%s)", launcher.name)
    return ManagedServer.start(launcher, repository, spec.server)
