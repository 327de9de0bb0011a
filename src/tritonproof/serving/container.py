"""Launch Triton in a container, through the docker SDK."""

import json
import os
import socket
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import docker

from tritonproof.errors import EnvironmentProblem, InputError, first_line
from tritonproof.progress import log
from tritonproof.serving import packages, poplar, script_lines
from tritonproof.serving.launch import LOOPBACK, Command, Launch, Launcher, lacking_flags
from tritonproof.serving.process import ServerProcess, is_supervised
from tritonproof.spec import ServerSpec

DEFAULT_IMAGE = "nvcr.io/nvidia/tritonserver:25.12-py3"
_HELPER = Path(__file__).parent / "inside/container.py"
_CONTAINER_PORTS = {"http": 8000, "grpc": 8001}
_REMOVAL_SECONDS = 30
_MODELS = Path("/models")
_BACKENDS = Path("/opt/tritonserver/backends")
_PACKAGES = Path("/opt/tritonproof-packages")
_COUNTER = Path("/opt/tritonproof-lines")
_HOST_LABEL = "tritonproof.host"
_FOLDER_LABEL = "tritonproof.folder"


def launcher(server: ServerSpec) -> Launcher:
    """Reach the engine, pull the image if it is absent, and install the packages for it."""
    image = server.image or DEFAULT_IMAGE
    gpus = _device_requests(server.gpus)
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

    @cache
    def python() -> packages.ServerPython:
        answer = _output_of(image, ["python3", "-I", "-c", packages.QUESTION], server.start_timeout)
        return packages.ServerPython.from_answer(answer, image)

    installed = packages.install(server.packages, python()) if server.packages else None

    @cache
    def flags_lacking() -> set[str]:
        return lacking_flags(_output_of(image, ["tritonserver", "--help"], server.start_timeout))

    def command(launch: Launch) -> Command:
        inside = replace(launch, repository=_MODELS)
        mounts = {_MODELS: launch.repository}
        if launch.polled_links:
            mounts[launch.polled_links] = launch.polled_links
            # The links hold this machine's paths.
            mounts[launch.repository.absolute()] = launch.repository
        if installed:
            site = Path(python().site_folders[0])
            (launch.folder / packages.PATH_FILE).write_text(packages.path_file_text(_PACKAGES))
            mounts[site / packages.PATH_FILE] = launch.folder / packages.PATH_FILE
            mounts[_PACKAGES] = installed
        if poplar.is_needed(server, launch.repository):
            settings, files = _for_ipus(server)
            settings["command"] = ["tritonserver", *inside.native_arguments(flags_lacking())]
            mounts |= files
        else:
            settings = _isolated(server, inside)
        settings["device_requests"] = gpus
        if any(launch.repository.glob("*/*/*.py")):
            # An image need have no python3. The report then says that no lines were counted.
            with suppress(EnvironmentProblem):
                mounts |= _counter_mounts(Path(python().site_folders[0]), launch.folder)
                variable = {script_lines.FOLDER_VARIABLE: str(_COUNTER)}
                settings["environment"] = settings.get("environment", {}) | variable
        settings["mounts"] = [
            docker.types.Mount(str(target), str(source.absolute()), "bind", read_only=True)
            for target, source in mounts.items()
        ]
        return _command(image, launch.folder, settings)

    return Launcher(
        f"docker {image}",
        command,
        has_http=lambda root: not poplar.is_needed(server, root),
        lacking=flags_lacking,
        is_native=False,
    )


def _isolated(server: ServerSpec, launch: Launch) -> dict[str, Any]:
    """Return the settings of a container with its own network, and ports on our loopback."""
    ports = vars(launch.ports)
    return {
        # Inside, it listens everywhere, as it must for published ports to reach it.
        "command": ["tritonserver", launch.repository_flag, *launch.arguments],
        "ports": {f"{p}/tcp": [LOOPBACK, ports[name]] for name, p in _CONTAINER_PORTS.items()},
        "shm_size": server.shm_size,
    }


def _for_ipus(server: ServerSpec) -> tuple[dict[str, Any], dict[Path, Path]]:
    """Return the settings and the mounts with which Graphcore's containers reach IPUs.

    A pod's IPUs are reached by RDMA, which needs the host's network and locked memory.
    """
    variables, files = poplar.fabric_settings()
    files |= {_BACKENDS / "poplar" / n: path for n, path in poplar.backend_files(server).items()}
    settings = {
        "network_mode": "host",
        "ipc_mode": "host",
        "devices": [str(path) for path in poplar.devices()],
        "cap_add": ["IPC_LOCK"],
        "ulimits": [docker.types.Ulimit(name="memlock", soft=-1, hard=-1)],
        "environment": variables,
    }
    return settings, files


def _command(image: str, folder: Path, settings: dict[str, Any]) -> Command:
    labels = {_HOST_LABEL: socket.gethostname(), _FOLDER_LABEL: str(folder)}
    settings = settings | {"image": image, "name": folder.name, "labels": labels}
    words = [sys.executable, "-P", str(_HELPER), json.dumps(settings)]
    return Command(words, dict(os.environ), _REMOVAL_SECONDS)


def _output_of(image: str, words: list[str], timeout: float) -> str:
    """Run a short command in the image, under a supervisor so that no container is left."""
    settings = {"entrypoint": words[:1], "command": words[1:], "network_mode": "none"}
    process = ServerProcess(lambda folder: _command(image, folder, settings), None)
    try:
        deadline = time.monotonic() + timeout
        while process.exit_status() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        return "\n".join(process.log.lines())
    finally:
        process.stop()


def _counter_mounts(site: Path, folder: Path) -> dict[Path, Path]:
    """Return the mounts with which the image's Python counts the lines that its scripts run."""
    (folder / script_lines.PATH_FILE).write_text(script_lines.PATH_FILE_TEXT)
    return {
        site / script_lines.PATH_FILE: folder / script_lines.PATH_FILE,
        _COUNTER: script_lines.write_counter(folder, link_package=False),
        _COUNTER / "coverage": script_lines.coverage_package(),
    }


def _device_requests(gpus: str | None) -> list[Any]:
    if not gpus:
        return []
    which = {"count": -1} if gpus == "all" else {"device_ids": gpus.replace(" ", "").split(",")}
    return [docker.types.DeviceRequest(capabilities=[["gpu"]], **which)]


def _remove_orphans(engine: Any) -> None:
    """Remove the containers of this host's and user's runs whose supervisor is gone."""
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
