"""A tritonserver that is already installed, with its own backends."""

import os
import shutil

from tritonproof.errors import EnvironmentProblem
from tritonproof.serving.launch import Command, Launch, Launcher
from tritonproof.spec import ServerSpec


def launcher(server: ServerSpec) -> Launcher:
    binary = shutil.which(server.binary or "tritonserver")
    if binary is None:
        raise EnvironmentProblem(
            f"{server.binary or 'tritonserver'} is not a program that can be run here. "
            "Give its path with --triton-binary."
        )
    backends = server.backend_directory
    if backends and not backends.is_dir():
        raise EnvironmentProblem(f"The backend folder {backends} does not exist. Check the path.")
    words = [str(binary), *([f"--backend-directory={backends}"] if backends else [])]

    def command(launch: Launch) -> Command:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        return Command([*words, *launch.native_arguments()], environment)

    return Launcher("binary", command)
