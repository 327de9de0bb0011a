"""A tritonserver that is already installed, with its own backends."""

import os
import shutil
import subprocess
from pathlib import Path

from tritonproof.errors import EnvironmentProblem
from tritonproof.progress import log
from tritonproof.serving import poplar
from tritonproof.serving.launch import Command, Launch, Launcher
from tritonproof.spec import ServerSpec


def launcher(server: ServerSpec) -> Launcher:
    binary = shutil.which(server.binary or "tritonserver")
    if binary is None:
        raise EnvironmentProblem(
            f"{server.binary or 'tritonserver'} is not a program that can be run here. "
            "Give its path with --triton-binary."
        )
    own = server.backend_directory
    if own and not own.is_dir():
        raise EnvironmentProblem(f"The backend folder {own} does not exist. Check the path.")
    lacking = _lacking_flags(binary)
    if "--grpc-address" in lacking:
        log.warning("This Triton has no --grpc-address, so it listens on every interface")

    def command(launch: Launch) -> Command:
        backends = own
        installed = own or Path(binary).resolve().parent.parent / "backends"
        needed = poplar.is_needed(server, launch.repository) and not (installed / "poplar").exists()
        if files := needed and poplar.backend_files(server):
            backends = _with_poplar(installed, files, launch.folder / "backends")
        words = [str(binary), *([f"--backend-directory={backends}"] if backends else [])]
        words += [
            word for word in launch.native_arguments() if word.partition("=")[0] not in lacking
        ]
        return Command(words, os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})

    return Launcher("binary", command, has_http=lambda _: "--http-port" not in lacking)


def _lacking_flags(binary: str) -> set[str]:
    """An old release has fewer flags, and so has a build with no HTTP or metrics."""
    try:
        result = subprocess.run([binary, "--help"], capture_output=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return set()
    usage = (result.stdout + result.stderr).decode(errors="replace")
    optional = {"--http-port", "--http-address", "--grpc-address", "--allow-metrics"}
    return {flag for flag in optional if flag not in usage} if "--grpc-port" in usage else set()


def _with_poplar(installed: Path, files: dict[str, Path], folder: Path) -> Path:
    (folder / "poplar").mkdir(parents=True)
    for backend in installed.glob("*"):
        (folder / backend.name).symlink_to(backend)
    for name, path in files.items():
        (folder / "poplar" / name).symlink_to(path)
    return folder
