"""Start a Triton of our own, wait until it answers, and explain its end if it dies."""

import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tritonproof.errors import EnvironmentProblem, InputError, RequestFailed, ServerError
from tritonproof.serving.launch import LOOPBACK, Launch, Launcher, Ports
from tritonproof.serving.loading import ModelLoader
from tritonproof.serving.process import ServerLog, ServerProcess
from tritonproof.serving.server import Server
from tritonproof.spec import ServerSpec
from tritonproof.triton import connect
from tritonproof.triton.endpoint import Endpoint

# Models are loaded by request, so a broken neighbour cannot stop the server.
EXPLICIT = ("--model-control-mode=explicit",)
POLLING = ("--model-control-mode=poll", "--repository-poll-secs=1", "--exit-on-error=false")

_PORT_ATTEMPTS = 5
_PORT_TAKEN = re.compile(r"already in use|port is already allocated", re.IGNORECASE)


class ManagedServer(Server):
    """A Triton that we started, and whose models we may therefore load and reload."""

    managed = True

    def __init__(
        self, launcher: Launcher, repository: Path, ports: Ports, log: ServerLog, spec: ServerSpec
    ) -> None:
        endpoint = Endpoint(spec.protocol, LOOPBACK, getattr(ports, spec.protocol))
        super().__init__(connect(endpoint, spec.request_timeout))
        self.launcher_name = launcher.name
        self.backends = launcher.backends
        self.onnxruntime = launcher.onnxruntime
        self.ports = ports
        self.log = log
        self._loader = ModelLoader(repository, ports.grpc, log, spec, self.notes)

    @classmethod
    @contextmanager
    def start(
        cls,
        launcher: Launcher,
        repository: Path,
        spec: ServerSpec,
        mode: tuple[str, ...] = EXPLICIT,
    ) -> Iterator["ManagedServer"]:
        """Run a server for the `with` block. `mode` holds its flags for model control."""
        process, ports = start_process(launcher, repository, spec, mode)
        try:
            server = cls(launcher, repository, ports, process.log, spec)
            with closing(server.client), server.explained():
                yield server
        finally:
            process.stop()

    def load(self, name: str, version: int | None = None) -> None:
        self._loader.load(name, version)

    def unload(self, name: str) -> None:
        """Unload a model, with its steps if it is an ensemble."""
        self._loader.unload(name)

    def start_unloading(self, name: str) -> None:
        """Unload a model whose name will not be used again, without waiting for it."""
        self._loader.start_unloading(name)

    def ready_versions(self, name: str) -> list[int]:
        """Return the versions of a model that the server has loaded."""
        return self._loader.ready_versions(name)

    def reset(self, name: str) -> bool:
        self._loader.reload(name)
        return True

    def log_tail(self) -> str:
        return self.log.tail()

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Add the server's fate and last words to a ServerError."""
        try:
            yield
        except ServerError as error:
            # The supervisor needs a moment to notice an exit.
            time.sleep(0.2)
            status = self.log.exit_status()
            what = f"Triton died in mid-run, {_ending(status)}." if status else str(error)
            raise EnvironmentProblem(f"{what}\nIts last log lines:\n{self.log.tail()}") from error


def start_process(
    launcher: Launcher,
    repository: Path,
    spec: ServerSpec,
    mode: tuple[str, ...] = EXPLICIT,
    shared_lease: Path | None = None,
) -> tuple[ServerProcess, Ports]:
    """Start a server, and return its process and ports once it answers.

    Another program can take a free port before Triton binds it, so that case is tried again.
    """
    fixed = " and ".join(str(port) for port in (spec.grpc_port, spec.http_port) if port)
    protocols = ("grpc", "http") if launcher.has_http(repository) else ("grpc",)
    if spec.protocol not in protocols:
        raise InputError(f"This server speaks {' and '.join(protocols)}. Leave --protocol out.")
    for _ in range(2 if fixed else _PORT_ATTEMPTS):
        ports = Ports.choose(spec)
        process = ServerProcess(
            lambda folder, ports=ports: launcher.command(  # type: ignore[misc]
                Launch(repository, ports, folder, (f"--id={folder.name}", *mode, *spec.arguments))
            ),
            shared_lease,
        )
        try:
            if _comes_up(process, ports, protocols, spec.start_timeout):
                return process, ports
        except BaseException:
            process.stop()
            raise
        process.stop()
    raise EnvironmentProblem(
        f"Triton cannot listen: port {fixed or 'after port'} is already in use. "
        "Stop what holds it, or choose another."
    )


def _comes_up(
    process: ServerProcess, ports: Ports, protocols: tuple[str, ...], timeout: float
) -> bool:
    """Wait until the server answers. Return False if it ended because a port was taken."""
    deadline = time.monotonic() + timeout
    while (status := process.exit_status()) is None:
        if _answers(ports, protocols, process.log):
            return True
        if time.monotonic() > deadline:
            raise EnvironmentProblem(
                f"Triton was not ready within {timeout:g} s. Raise 'server.start_timeout' if it "
                f"is only slow. Its last log lines:\n{process.log.tail()}"
            )
        time.sleep(0.02)
    if any(_PORT_TAKEN.search(line) for line in process.log.lines()):
        return False
    raise EnvironmentProblem(f"Triton did not start, {_ending(status)}:\n{process.log.tail()}")


def _answers(ports: Ports, protocols: tuple[str, ...], log: ServerLog) -> bool:
    """The id shows that it is our server that answers, and not another that won the port."""
    for protocol in protocols:
        endpoint = Endpoint(protocol, LOOPBACK, getattr(ports, protocol))
        try:
            with closing(connect(endpoint, timeout=1)) as client:
                if client.server_metadata().get("name") != log.folder.name:
                    return False
        except (ServerError, RequestFailed):
            return False
    return True


def _ending(status: str) -> str:
    return f"killed by signal {status[1:]}" if status.startswith("-") else f"exit status {status}"
