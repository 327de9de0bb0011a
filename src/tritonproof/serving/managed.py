"""Start a Triton of our own, wait until it answers, and explain its end if it dies."""

import re
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from tritonproof import progress
from tritonproof.core.deployment import ScriptLines
from tritonproof.errors import EnvironmentProblem, InputError, RequestFailed, ServerError
from tritonproof.progress import waiting
from tritonproof.serving import access, script_lines
from tritonproof.serving.access import EXPLICIT
from tritonproof.serving.control import Calls, mark_environments
from tritonproof.serving.inside.supervisor import socket_folder
from tritonproof.serving.launch import LOOPBACK, Command, Launch, Launcher, Ports
from tritonproof.serving.loading import ModelLoader
from tritonproof.serving.process import ServerLog, ServerProcess
from tritonproof.serving.server import InferenceServer
from tritonproof.serving.substitutes import has_steps_to_substitute
from tritonproof.spec import ServerSpec
from tritonproof.triton import connect
from tritonproof.triton.endpoint import Endpoint

_GRACE_SECONDS = 10
_PORT_ATTEMPTS = 5
_PORT_TAKEN = re.compile(r"already in use|port is already allocated", re.IGNORECASE)


class ManagedServer(InferenceServer):
    """A Triton that we started, and whose models we may therefore load and reload."""

    managed = True

    def __init__(
        self, launcher: Launcher, repository: Path, ports: Ports, log: ServerLog, spec: ServerSpec
    ) -> None:
        endpoint = Endpoint(spec.protocol, LOOPBACK, getattr(ports, spec.protocol))
        super().__init__(connect(endpoint, spec.request_timeout))
        self.launcher_name = launcher.name
        self.backends = launcher.backends
        self.repository = repository
        if launcher.onnxruntime:
            self.libraries["onnxruntime"] = launcher.onnxruntime
        self.ports = ports
        self.log = log
        calls = Calls(ports, log.folder.name, spec.start_timeout)
        self.grpc_address = calls.grpc_address
        self._request_timeout = spec.request_timeout
        self._other = None
        if launcher.has_http(repository):
            other = "http" if spec.protocol == "grpc" else "grpc"
            port = getattr(ports, other)
            self._other = Endpoint(
                other, LOOPBACK, port or 1, socket=None if port else calls.socket
            )
        self._loader = ModelLoader(launcher, repository, calls, log, spec, self.notes)

    @classmethod
    @contextmanager
    def start(
        cls,
        launcher: Launcher,
        repository: Path,
        spec: ServerSpec,
        mode: tuple[str, ...] = EXPLICIT,
        both_ports: bool = False,
    ) -> Iterator["ManagedServer"]:
        """Run a server for the `with` block. `mode` holds its flags for model control."""
        with waiting("Starting Triton", about=launcher.name, announce=False):
            process, ports = start_process(launcher, repository, spec, mode, both_ports)
        try:
            server = cls(launcher, repository, ports, process.log, spec)
            with closing(server.client), server.explained():
                yield server
        finally:
            process.stop()

    def load(self, name: str, version: int | None = None) -> None:
        self._loader.load(name, version)

    @contextmanager
    def counting_lines(self, name: str) -> Iterator[ScriptLines | None]:
        assert self.repository
        with script_lines.listening(self.log.folder, self.repository) as lines:
            # Counting starts when a script is imported.
            if lines and self.ready_versions(name):
                self.unload(name)
            yield lines

    @contextmanager
    def over_other_protocol(self) -> Iterator[InferenceServer | None]:
        if self._other is None:
            yield None
            return
        with closing(connect(self._other, self._request_timeout)) as client:
            yield InferenceServer(client)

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

    def require_no_limit(self, error: RequestFailed) -> None:
        self._loader.require_no_limit(error)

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
    both_ports: bool = False,
    shared_lease: Path | None = None,
) -> tuple[ServerProcess, Ports]:
    """Start a server whose unsafe APIs are closed, and return its process and ports.

    Another program can take a free port before Triton binds it, so that case is tried again.
    """
    protocols = ("grpc", "http") if launcher.has_http(repository) else ("grpc",)
    if spec.protocol not in protocols:
        raise InputError(f"This server speaks {' and '.join(protocols)}. Leave --protocol out.")
    if not (spec.unrestricted or access.can_close_apis(launcher.lacking())):
        progress.log.warning(
            "This Triton cannot close its shared-memory, trace and logging APIs to other users. "
            "Releases from 23.11 on can"
        )
    private = None
    if EXPLICIT[0] in mode and not both_ports and not has_steps_to_substitute(repository, spec):
        private = access.private_protocol(launcher, spec)
    fixed = " and ".join(str(port) for port in (spec.grpc_port, spec.http_port) if port)
    for _ in range(2 if fixed else _PORT_ATTEMPTS):
        ports = Ports.choose(spec)
        if private:
            ports = replace(ports, **{private: None})
        command = partial(_command, launcher, repository, spec, mode, ports)
        process = ServerProcess(command, shared_lease)
        try:
            if _comes_up(process, ports, protocols, spec.start_timeout):
                if _can_mark(launcher, spec, mode, ports):
                    folder = process.log.folder
                    calls = Calls(ports, folder.name, spec.start_timeout)
                    mark_environments(calls, folder, launcher.backends)
                return process, ports
        except BaseException:
            process.stop()
            raise
        process.stop()
    raise EnvironmentProblem(
        f"Triton cannot listen: port {fixed or 'after port'} is already in use. "
        "Stop what holds it, or choose another."
    )


def _command(
    launcher: Launcher,
    repository: Path,
    spec: ServerSpec,
    mode: tuple[str, ...],
    ports: Ports,
    folder: Path,
) -> Command:
    launch = Launch(repository, ports, folder, (f"--id={folder.name}", *mode, *spec.arguments))
    if ports.has_socket:
        socket_folder(launch.id).mkdir(mode=0o700)
    elif EXPLICIT[0] in mode and not _has_open_api(spec):
        launch = access.with_polled_links(launch)
    if not spec.unrestricted:
        launch = access.with_apis_closed(launch, launcher.lacking())
    command = launcher.command(launch)
    if _can_mark(launcher, spec, mode, ports):
        return command
    # Triton needs a second or two to remove its folders in /tmp itself.
    return replace(command, grace=max(command.grace, _GRACE_SECONDS))


def _has_open_api(spec: ServerSpec) -> bool:
    """Say whether models are loaded by request over a port. A stand-in must be polled."""
    return spec.unrestricted and not spec.stand_in


def _can_mark(launcher: Launcher, spec: ServerSpec, mode: tuple[str, ...], ports: Ports) -> bool:
    """Say whether we know the server's backends, and may call its repository API."""
    has_api = EXPLICIT[0] in mode and (ports.has_socket or _has_open_api(spec))
    return has_api and bool(launcher.backends)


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
        port = getattr(ports, protocol)
        if port is None:
            if not any(map(_is_listening, socket_folder(log.folder.name).glob("*"))):
                return False
            continue
        endpoint = Endpoint(protocol, LOOPBACK, port)
        try:
            with closing(connect(endpoint, timeout=1)) as client:
                if client.server_metadata().get("name") != log.folder.name:
                    return False
        except (ServerError, RequestFailed):
            return False
    return True


def _is_listening(path: Path) -> bool:
    """A socket's file is there a moment before it takes connections."""
    with socket.socket(socket.AF_UNIX) as client:
        return client.connect_ex(str(path)) == 0


def _ending(status: str) -> str:
    return f"killed by signal {status[1:]}" if status.startswith("-") else f"exit status {status}"
