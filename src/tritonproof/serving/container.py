"""Triton in a container, through the docker SDK."""

import json
import os
import socket
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import docker

from tritonproof.errors import EnvironmentProblem, InputError, first_line
from tritonproof.progress import log
from tritonproof.serving import poplar
from tritonproof.serving.launch import LOOPBACK, Command, Launch, Launcher
from tritonproof.serving.process import is_supervised
from tritonproof.spec import ServerSpec

DEFAULT_IMAGE = "nvcr.io/nvidia/tritonserver:25.12-py3"
_HELPER = Path(__file__).parent / "inside/container.py"
_CONTAINER_PORTS = {"http": 8000, "grpc": 8001}
_REMOVAL_SECONDS = 30
_BACKENDS = "/opt/tritonserver/backends"
_HOST_LABEL, _FOLDER_LABEL = "tritonproof.host", "tritonproof.folder"


def launcher(server: ServerSpec) -> Launcher:
    image, gpus = server.image or DEFAULT_IMAGE, _device_requests(server.gpus)
    try:
        docker.utils.parse_bytes(server.shm_size)
    except docker.errors.DockerException as error:
        raise InputError("'server.shm_size' should be a size such as 1g or 512m.") from error
    try:
        with closing(docker.from_env()) as engine:
            _remove_orphans(engine)
            _ensure_image(engine, image)
    except (docker.errors.DockerException, OSError) as error:
        raise EnvironmentProblem(
            f"Docker cannot provide {image}: {first_line(error)}. Check that the engine runs, "
            "that you may use it, and the image's name; or use --launcher embedded."
        ) from error

    def command(launch: Launch) -> Command:
        ports = vars(launch.ports)
        settings: dict[str, Any] = {
            "image": image,
            "name": launch.id,
            # Inside, it listens everywhere, as it must for published ports to reach it.
            "command": ["tritonserver", "--model-repository=/models", *launch.arguments],
            "mounts": [docker.types.Mount("/models", str(launch.repository), "bind", True)],
            "ports": {f"{p}/tcp": [LOOPBACK, ports[name]] for name, p in _CONTAINER_PORTS.items()},
            "shm_size": server.shm_size,
            "device_requests": gpus,
            "labels": {_HOST_LABEL: socket.gethostname(), _FOLDER_LABEL: str(launch.folder)},
        }
        if poplar.is_needed(server, launch.repository):
            _add_ipus(settings, poplar.backend_files(server))
        words = [sys.executable, "-P", str(_HELPER), json.dumps(settings)]
        return Command(words, dict(os.environ), _REMOVAL_SECONDS)

    return Launcher(
        f"docker {image}", command, has_http=lambda root: not poplar.is_needed(server, root)
    )


def _add_ipus(settings: dict[str, Any], backend: dict[str, Path]) -> None:
    """IPUs are reached over RDMA, which needs its devices and locked memory."""
    settings["mounts"] += [
        docker.types.Mount(f"{_BACKENDS}/poplar/{name}", str(path), "bind", True)
        for name, path in backend.items()
    ]
    settings |= {
        "devices": [str(path) for path in Path("/dev").glob("infiniband")],
        "cap_add": ["IPC_LOCK"],
        "ulimits": [docker.types.Ulimit(name="memlock", soft=-1, hard=-1)],
        "environment": {k: v for k, v in os.environ.items() if k.startswith("IPUOF_")},
    }


def _device_requests(gpus: str | None) -> list[Any]:
    if not gpus:
        return []
    which = {"count": -1} if gpus == "all" else {"device_ids": gpus.replace(" ", "").split(",")}
    return [docker.types.DeviceRequest(capabilities=[["gpu"]], **which)]


def _remove_orphans(engine: Any) -> None:
    """Containers of runs from this host and user whose supervisor is gone."""
    label = f"{_HOST_LABEL}={socket.gethostname()}"
    for entry in engine.api.containers(all=True, filters={"label": label}):
        folder = Path(entry["Labels"][_FOLDER_LABEL])
        if os.access(folder.parent, os.W_OK) and not is_supervised(folder):
            engine.api.remove_container(entry["Id"], force=True)


def _ensure_image(engine: Any, image: str) -> None:
    try:
        engine.images.get(image)
        return
    except docker.errors.ImageNotFound:
        log.info("Pulling %s", image)
    layers: dict[str, bool] = {}
    for event in engine.api.pull(image, stream=True, decode=True):
        # A pull that fails half-way still has the status 200.
        if "error" in event:
            raise docker.errors.DockerException(event["error"])
        status = event.get("status", "")
        if status in ("Pulling fs layer", "Already exists", "Pull complete"):
            layers[event["id"]] = status != "Pulling fs layer"
        if status == "Pull complete":
            log.info("Pulling %s: %d of %d layers", image, sum(layers.values()), len(layers))
