"""Load one model, and what it depends on, into a server that we started."""

import json
import re
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tritonproof.errors import EnvironmentProblem, InputError, LoadRefused, ServerError
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.serving.launch import LOOPBACK
from tritonproof.serving.process import ServerLog
from tritonproof.spec import ServerSpec
from tritonproof.triton.endpoint import Endpoint
from tritonproof.triton.grpc_client import open_channel
from tritonproof.triton.model import ensemble_steps

_OTHER_SERVER = "Use a Triton that has it: --launcher docker, --triton-binary or --url."
_ADVICE = {
    r"unable to find (backend|'libtriton_)": f"This server lacks that backend. {_OTHER_SERVER}",
    r"no GPUs are available|unsupported gpu id": f"This server has no such GPU. {_OTHER_SERVER}",
    r"No module named": "Add the package with --runtime-package, or under 'server.packages'.",
    r"shared memory|MemoryError|bad_alloc": "Give the server more memory, or a larger /dev/shm.",
    r"Stub process .* is not healthy": "The Python backend's process died while loading.",
}
# Triton 2.51 now and then never finishes unloading a decoupled model. It loads anew regardless.
_UNLOAD_SECONDS = 10
_NO_GPUS = "no GPUs are available"


class ModelLoader:
    def __init__(
        self, repository: Path, port: int, log: ServerLog, spec: ServerSpec, notes: list[str]
    ) -> None:
        self._repository = repository
        self._endpoint = Endpoint("grpc", LOOPBACK, port)
        self._log = log
        self._spec = spec
        self._notes = notes
        self._versions: dict[str, int | None] = {}

    def load(self, name: str, version: int | None) -> None:
        folder = ModelFolder(self._repository, name)
        self._versions[name] = version
        for other in self._spec.also_load:
            self._load(other, None)
        for member in self._members(folder):
            for called in _called_models(member):
                # A name in a script may be chance, so a neighbour that fails is no error.
                self._refusal(called, None)
        self._load(name, _config_for(folder, version))

    def ready_versions(self, name: str) -> list[int]:
        return [int(m.version) for m in self._index() if (m.name, m.state) == (name, "READY")]

    def reload(self, name: str) -> None:
        self.unload(name)
        self.load(name, self._versions.get(name))

    def unload(self, name: str) -> None:
        request = service_pb2.RepositoryModelUnloadRequest(model_name=name)
        # Triton 21.05 has no parameters here, and a plain model needs none.
        if ensemble_steps(ModelFolder(self._repository, name).config()):
            request.parameters["unload_dependents"].bool_param = True
        self._call("RepositoryModelUnload", request)
        deadline = time.monotonic() + _UNLOAD_SECONDS
        while any(m.state == "UNLOADING" for m in self._index()) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _load(self, name: str, config: configs.Config | None) -> None:
        reason = self._refusal(name, config)
        if reason and _NO_GPUS in reason and not self._spec.gpus:
            config = config or ModelFolder(self._repository, name).config()
            if groups := config.get("instance_group"):
                on_cpu = [{"kind": "KIND_CPU", "count": g.get("count", 1)} for g in groups]
                reason = self._refusal(name, config | {"instance_group": on_cpu})
                self._notes.append(
                    "The config asks for a GPU. This server has none: it ran on the CPU."
                )
        if reason is None:
            return
        for pattern, advice in _ADVICE.items():
            if re.search(pattern, reason):
                raise EnvironmentProblem(f"Triton cannot load '{name}': {reason}\n{advice}")
        raise LoadRefused(reason)

    def _refusal(self, name: str, config: configs.Config | None) -> str | None:
        request = service_pb2.RepositoryModelLoadRequest(model_name=name)
        if config is not None:
            request.parameters["config"].string_param = json.dumps(config)
        log_start = self._log.size()
        try:
            self._call("RepositoryModelLoad", request)
        except LoadRefused as error:
            # The reply often says only that loading failed, and the log says why.
            errors = [
                line.partition("] ")[2].strip('"') or line
                for line in self._log.lines(log_start)
                if re.match(r"E\d{4} |\[libprotobuf ERROR", line)
            ]
            return _without_stack(errors[0] if errors else str(error))
        return None

    def _index(self) -> Any:
        return self._call("RepositoryIndex", service_pb2.RepositoryIndexRequest()).models

    def _call(self, method: str, request: Any) -> Any:
        timeout = self._spec.start_timeout
        with closing(open_channel(self._endpoint)) as channel:
            try:
                stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
                return getattr(stub, method)(request, timeout)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise ServerError(
                        f"The model did not load within {timeout:g} s. "
                        "Raise 'server.start_timeout' if it is only slow."
                    ) from None
                if error.code() == grpc.StatusCode.UNAVAILABLE and "load" not in error.details():
                    raise ServerError(f"Triton stopped answering: {error.details()}") from None
                raise LoadRefused(error.details()) from None

    def _members(self, folder: ModelFolder) -> list[ModelFolder]:
        steps = {step.get("model_name", "") for step in ensemble_steps(folder.config())}
        names = sorted(steps & set(model_names(folder.root)))
        return [folder, *(ModelFolder(folder.root, name) for name in names)]


def _config_for(folder: ModelFolder, version: int | None) -> configs.Config | None:
    """A config that serves `version`, for this server only. None if the one on disk does."""
    if version is None or version in folder.served_versions():
        return None
    manifest = folder.manifest(version)
    if manifest and configs.parse(manifest.config).get("backend") == "poplar":
        raise InputError(
            f"Triton 21.05 serves only the version that the config pins. Run `tritonproof repo "
            f"rollback {folder.name} --to {version}` first."
        )
    config = configs.parse(manifest.config) if manifest else folder.config()
    return configs.pinned_to(config, version)


def _called_models(folder: ModelFolder) -> list[str]:
    """Neighbours that a Python model names, and so may call. Triton does not track those."""
    scripts = [path for v in folder.versions() for path in folder.version_path(v).glob("*.py")]
    text = "".join(path.read_text(errors="replace") for path in scripts if path.is_file())
    if "InferenceRequest" not in text:
        return []
    quoted = set(
        re.findall(r"""(?=["']([\w.+@-]+)["'])""", text + (configs.read_text(folder.path) or ""))
    )
    return sorted((quoted & set(model_names(folder.root))) - {folder.name})


def _without_stack(reason: str) -> str:
    headline = re.split(r"(?:\\n|\n)+At:", reason)[0]
    return " ".join(headline.replace("\\n", " ").replace('\\"', '"').split())
