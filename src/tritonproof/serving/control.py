"""Load and unload models on a server of ours, in the way that `access` has left open."""

import base64
import json
import re
import shutil
import socket
import tarfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, Literal, Protocol
from urllib.parse import quote

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tritonproof.errors import EnvironmentProblem, LoadRefused, ServerError
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.dependencies import members
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.serving.access import POLLED_REPOSITORY
from tritonproof.serving.inside.supervisor import socket_folder
from tritonproof.serving.launch import LOOPBACK, Ports
from tritonproof.serving.process import MARKER_MODEL, ServerLog
from tritonproof.serving.substitutes import Substitute
from tritonproof.triton.model import ensemble_steps

ERROR_LINE = re.compile(r"E\d{4} |\[libprotobuf ERROR")
# Triton polls each second, so after this long it has seen a change.
_POLL_SECONDS = 2.5


# A string, a flag or a file's content, by the name of a parameter of Triton's repository API.
Parameters = Mapping[str, str | bool | bytes]


class ModelControl(Protocol):
    """A way to change what a server has loaded."""

    def load(self, name: str, substitutes: Mapping[str, Substitute]) -> None:
        """Load a model with its steps, or raise LoadRefused. `substitutes` replace some of them."""

    def start_unloading(self, name: str) -> None:
        """Unload a model with its steps. It may return before their memory is free."""


class Calls:
    """Makes single calls to a server of ours, and waits as long as a load may take."""

    def __init__(self, ports: Ports, server_id: str, timeout: float) -> None:
        sockets = socket_folder(server_id)
        # Where the protocol that has no port listens.
        self.socket = sockets / ("http" if ports.grpc else "grpc:1")
        self.grpc_address = f"{LOOPBACK}:{ports.grpc}" if ports.grpc else f"unix:{self.socket}"
        self._http_socket = None if ports.http else self.socket
        self._timeout = timeout

    def call(self, method: str, request: Any) -> Any:
        """Return a gRPC reply. Raises LoadRefused for an error, and ServerError for no answer."""
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        with closing(grpc.insecure_channel(self.grpc_address, options)) as channel:
            try:
                stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
                return getattr(stub, method)(request, self._timeout)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise self._too_slow() from None
                is_silent = error.code() == grpc.StatusCode.UNAVAILABLE
                if is_silent and not re.search("load|model", error.details()):
                    raise ServerError(f"Triton stopped answering: {error.details()}") from None
                raise LoadRefused(error.details()) from None

    def change(self, action: Literal["load", "unload"], name: str, parameters: Parameters) -> None:
        """Call the repository API, over the protocol on which it is open to us."""
        if self._http_socket:
            self._post(f"/v2/repository/models/{quote(name, safe='')}/{action}", parameters)
            return
        method = f"RepositoryModel{action.title()}"
        fields = {str: "string_param", bool: "bool_param", bytes: "bytes_param"}
        typed = {key: {fields[type(value)]: value} for key, value in parameters.items()}
        request = getattr(service_pb2, f"{method}Request")(model_name=name, parameters=typed)
        self.call(method, request)

    def _post(self, path: str, parameters: Parameters) -> None:
        body = json.dumps(
            {"parameters": parameters}, default=lambda content: base64.b64encode(content).decode()
        )
        with closing(HTTPConnection("localhost")) as connection:
            try:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(self._timeout)
                connection.sock.connect(str(self._http_socket))
                connection.request("POST", path, body)
                reply = connection.getresponse()
                text = reply.read().decode(errors="replace")
            except TimeoutError:
                raise self._too_slow() from None
            except (OSError, HTTPException) as error:
                raise ServerError(f"Triton stopped answering: {error}") from None
        if reply.status != 200:
            raise LoadRefused(json.loads(text)["error"])

    def ready_versions(self, name: str) -> list[int]:
        """List the versions of a model that the server has ready."""
        try:
            reply = self.call("ModelMetadata", service_pb2.ModelMetadataRequest(name=name))
        except LoadRefused:
            return []
        return sorted(map(int, reply.versions))

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for the server to bring something about, or raise ServerError."""
        deadline = time.monotonic() + self._timeout
        while not condition():
            if time.monotonic() > deadline:
                raise self._too_slow()
            time.sleep(0.05)

    def _too_slow(self) -> ServerError:
        return ServerError(
            f"The model did not load within {self._timeout:g} s. "
            "Raise 'server.start_timeout' if it is only slow."
        )


def control_of(repository: Path, calls: Calls, log: ServerLog) -> ModelControl:
    """Return the way that the server was started with, as its run folder shows."""
    if (log.folder / POLLED_REPOSITORY).is_dir():
        return _PolledLinks(repository, calls, log)
    return _RepositoryApi(repository, calls)


def mark_environments(calls: Calls, run_folder: Path, backends: Iterable[str]) -> None:
    """Leave the server's id in its /tmp/python_env_* folders, for the supervisor to remove them.

    Each backend that is built on Python makes one, and tells nobody which. It unpacks this
    environment there, finds it incomplete, and so starts no process.
    """
    path = run_folder / f"{MARKER_MODEL}.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(tarfile.TarInfo(run_folder.name))
    config = {
        "instance_group": [{"kind": "KIND_CPU"}],
        "parameters": {"EXECUTION_ENV_PATH": {"string_value": str(path)}},
    }
    for backend in backends:
        text = json.dumps(config | {"backend": backend})
        with suppress(LoadRefused):
            calls.change("load", MARKER_MODEL, {"config": text, "file:1/model.py": b"#"})


class _RepositoryApi:
    """Triton's own way to load models."""

    def __init__(self, repository: Path, calls: Calls) -> None:
        self._repository = repository
        self._calls = calls

    def load(self, name: str, substitutes: Mapping[str, Substitute]) -> None:
        # Triton reads a step's config from the disk again whenever it loads the ensemble.
        if steps := sorted(substitutes.keys() - {name}):
            raise EnvironmentProblem(
                f"The step '{steps[0]}' asks for a GPU or a packed environment that is not here, "
                "and this server cannot be given another config for a step. Use the embedded "
                "server, without 'server.unrestricted'."
            )
        own = substitutes.get(name)
        self._calls.change("load", name, {"config": json.dumps(own.config)} if own else {})

    def start_unloading(self, name: str) -> None:
        # Triton 21.05 has no parameters here, and a plain model needs none.
        is_ensemble = ensemble_steps(ModelFolder(self._repository, name).config())
        self._calls.change("unload", name, {"unload_dependents": True} if is_ensemble else {})


class _PolledLinks:
    """Links models into the folder that the server polls, and waits for it to notice.

    This is slower, and is for a server that has no private socket.
    """

    def __init__(self, repository: Path, calls: Calls, log: ServerLog) -> None:
        self._repository = repository.absolute()
        self._calls = calls
        self._log = log
        self._polled = log.folder / POLLED_REPOSITORY

    def load(self, name: str, substitutes: Mapping[str, Substitute]) -> None:
        if not (self._repository / name).is_dir():
            raise LoadRefused(f"the repository has no model '{name}'")
        texts = {each: configs.render(given.config).encode() for each, given in substitutes.items()}
        text = texts.get(name) or self._copy_of_config(name)
        place = self._polled / name
        if place.exists():
            staged = None if place.is_symlink() else (place / configs.CONFIG_NAME).read_bytes()
            if staged != text:
                self.start_unloading(name)
        added = [each for each in self._with_steps(name) if not (self._polled / each).exists()]
        log_start = self._log.size()
        for each in reversed(added):
            self._link(each, text if each == name else texts.get(each), substitutes.get(each))
        if not self._becomes_ready(name, log_start):
            # Triton would try them again at every poll.
            self._remove(added)
            raise LoadRefused(f"failed to load '{name}'")

    def start_unloading(self, name: str) -> None:
        names = self._with_steps(name)
        self._remove(names)
        self._calls.wait_until(lambda: not any(map(self._calls.ready_versions, names)))

    def _copy_of_config(self, name: str) -> bytes | None:
        """Return the config to serve, or None to link the model's whole folder."""
        folder = ModelFolder(self._repository, name)
        own = folder.path / configs.CONFIG_NAME
        # With a copy of our export's config, a later publish does not change what is served.
        is_ours = own.is_file() and folder.readable_manifest(folder.current_version())
        return own.read_bytes() if is_ours else None

    def _becomes_ready(self, name: str, log_start: int) -> bool:
        refusals = [f"failed to load '{each}'" for each in self._with_steps(name)]
        last_progress = time.monotonic()

        def is_settled() -> bool:
            nonlocal last_progress
            errors = "\n".join(filter(ERROR_LINE.match, self._log.lines(log_start)))
            if any(refusal in errors for refusal in refusals):
                return True
            index = self._calls.call("RepositoryIndex", service_pb2.RepositoryIndexRequest())
            if any(model.state == "LOADING" for model in index.models):
                last_progress = time.monotonic()
                return False
            # A config that is refused starts no load, and its error need not name the model.
            is_stuck = bool(errors) and time.monotonic() - last_progress > _POLL_SECONDS
            return is_stuck or bool(self._calls.ready_versions(name))

        self._calls.wait_until(is_settled)
        return bool(self._calls.ready_versions(name))

    def _with_steps(self, name: str) -> list[str]:
        return [member.name for member, _ in members(ModelFolder(self._repository, name), None)]

    def _link(self, name: str, config: bytes | None, substitute: Substitute | None) -> None:
        source = ModelFolder(self._repository, name)
        if config is None:
            (self._polled / name).symlink_to(source.path)
            return
        staged = self._log.folder / f"staged-{name}"
        staged.mkdir()
        (staged / configs.CONFIG_NAME).write_bytes(config)
        if substitute and substitute.write_version:
            # A plan is seldom committed, and git keeps no empty folder.
            for version in source.served_versions() or [1]:
                (staged / str(version)).mkdir()
                substitute.write_version(staged / str(version))
        for entry in source.path.iterdir():
            if not (staged / entry.name).exists():
                (staged / entry.name).symlink_to(entry)
        staged.rename(self._polled / name)

    def _remove(self, names: list[str]) -> None:
        for place in (self._polled / name for name in names):
            if place.is_symlink():
                place.unlink()
            else:
                shutil.rmtree(place, ignore_errors=True)
