"""Make a server that `access` has closed load and unload models, through its private folder."""

import json
import re
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tritonproof.errors import LoadRefused, ServerError
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.serving.access import CONTROL_MODEL, ORDERS, POLLED_REPOSITORY
from tritonproof.serving.launch import LOOPBACK
from tritonproof.serving.process import ServerLog
from tritonproof.triton.endpoint import Endpoint
from tritonproof.triton.grpc_client import open_channel
from tritonproof.triton.model import ensemble_steps

ERROR_LINE = re.compile(r"E\d{4} |\[libprotobuf ERROR")
# Triton polls each second, so after this long it has seen a change.
_POLL_SECONDS = 2.5


class Control(Protocol):
    """A way to change what a server has loaded."""

    def load(self, name: str, config: configs.Config | None) -> None:
        """Load a model with its steps, or raise LoadRefused. `config` replaces the one on disk."""

    def start_unloading(self, name: str) -> None:
        """Unload a model with its steps. It may return before their memory is free."""


class Calls:
    """Makes single gRPC calls to a server of ours, and waits as long as a load may take."""

    def __init__(self, port: int, timeout: float) -> None:
        self._endpoint = Endpoint("grpc", LOOPBACK, port)
        self._timeout = timeout

    def call(self, method: str, request: Any) -> Any:
        """Return the reply. Raises LoadRefused for an error, and ServerError if there is none."""
        with closing(open_channel(self._endpoint)) as channel:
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


def control_of(repository: Path, calls: Calls, log: ServerLog) -> Control:
    """Return the way that the server was started with, as its run folder shows."""
    if (log.folder / POLLED_REPOSITORY).is_dir():
        return _PolledLinks(repository, calls, log)
    return _ControlModel(repository, calls, log.folder / ORDERS)


def step_names(folder: ModelFolder) -> list[str]:
    """List the steps of an ensemble that are in its repository. Any other model has none."""
    steps = {step.get("model_name", "") for step in ensemble_steps(folder.config())}
    return sorted(steps & set(model_names(folder.root)))


class _ControlModel:
    """Writes an order, and asks our model inside the server to carry it out."""

    def __init__(self, repository: Path, calls: Calls, orders: Path) -> None:
        self._repository = repository
        self._calls = calls
        self._orders = orders

    def load(self, name: str, config: configs.Config | None) -> None:
        self._order(action="load", model=name, config="" if config is None else json.dumps(config))

    def start_unloading(self, name: str) -> None:
        is_ensemble = bool(ensemble_steps(ModelFolder(self._repository, name).config()))
        self._order(action="unload", model=name, with_steps=is_ensemble)

    def _order(self, **order: object) -> None:
        path = self._orders / uuid.uuid4().hex
        try:
            path.write_text(json.dumps(order))
            request = service_pb2.ModelInferRequest(model_name=CONTROL_MODEL, id=path.name)
            self._calls.call("ModelInfer", request)
        except LoadRefused as error:
            if CONTROL_MODEL in str(error):
                raise ServerError(f"Triton can no longer load models: {error}") from None
            raise
        except FileNotFoundError:
            raise ServerError("Triton has stopped.") from None
        finally:
            path.unlink(missing_ok=True)


class _PolledLinks:
    """Links models into the folder that the server polls, and waits for it to notice.

    This is slower, and is for a Triton that cannot run the control model or close its APIs.
    """

    def __init__(self, repository: Path, calls: Calls, log: ServerLog) -> None:
        self._repository = repository.absolute()
        self._calls = calls
        self._log = log
        self._polled = log.folder / POLLED_REPOSITORY

    def load(self, name: str, config: configs.Config | None) -> None:
        if not (self._repository / name).is_dir():
            raise LoadRefused(f"the repository has no model '{name}'")
        place = self._polled / name
        if place.exists() and (config is not None or not place.is_symlink()):
            self.start_unloading(name)
        added = [each for each in self._with_steps(name) if not (self._polled / each).exists()]
        log_start = self._log.size()
        for each in reversed(added):
            self._link(each, config if each == name else None)
        if not self._becomes_ready(name, log_start):
            # Triton would try them again at every poll.
            self._remove(added)
            raise LoadRefused(f"failed to load '{name}'")

    def start_unloading(self, name: str) -> None:
        names = self._with_steps(name)
        self._remove(names)
        self._calls.wait_until(lambda: not any(map(self._calls.ready_versions, names)))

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
        names = [name]
        for each in names:
            steps = step_names(ModelFolder(self._repository, each))
            names += [step for step in steps if step not in names]
        return names

    def _link(self, name: str, config: configs.Config | None) -> None:
        source = self._repository / name
        if config is None:
            (self._polled / name).symlink_to(source)
            return
        staged = self._log.folder / f"staged-{name}"
        staged.mkdir()
        for entry in source.iterdir():
            if entry.name != configs.CONFIG_NAME:
                (staged / entry.name).symlink_to(entry)
        (staged / configs.CONFIG_NAME).write_text(configs.render(config), encoding="utf-8")
        staged.rename(self._polled / name)

    def _remove(self, names: list[str]) -> None:
        for place in (self._polled / name for name in names):
            if place.is_symlink():
                place.unlink()
            else:
                shutil.rmtree(place, ignore_errors=True)
