"""Launch a tritonserver that is already installed, with its own backends."""

import os
import shutil
import subprocess
from pathlib import Path

from tritonproof.errors import EnvironmentProblem
from tritonproof.installing import run_setup
from tritonproof.serving import packages, poplar, script_lines
from tritonproof.serving.launch import Command, Launch, Launcher, lacking_flags
from tritonproof.spec import ServerSpec


def launcher(server: ServerSpec) -> Launcher:
    """Find the program, learn which flags it takes, and install the packages that it is to get."""
    binary = shutil.which(server.binary or "tritonserver")
    if binary is None:
        raise EnvironmentProblem(
            f"{server.binary or 'tritonserver'} is not a program that can be run here. "
            "Give its path with --triton-binary."
        )
    own = server.backend_directory
    if own and not own.is_dir():
        raise EnvironmentProblem(f"The backend folder {own} does not exist. Check the path.")
    lacking = lacking_flags(_output_of(binary, "--help"))
    path_file = _install_packages(server) if server.packages else None

    def command(launch: Launch) -> Command:
        backends = own
        installed = own or Path(binary).resolve().parent.parent / "backends"
        needed = poplar.is_needed(server, launch.repository) and not (installed / "poplar").exists()
        if files := needed and poplar.backend_files(server):
            backends = _with_poplar(installed, files, launch.folder / "backends")
        words = [str(binary), *([f"--backend-directory={backends}"] if backends else [])]
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        if path_file:
            programs = _python_with(
                path_file + script_lines.PATH_FILE_TEXT, launch.folder / "python"
            )
            counter = script_lines.write_counter(launch.folder)
            environment[script_lines.FOLDER_VARIABLE] = str(counter)
            environment["PATH"] = os.pathsep.join([str(programs), *os.get_exec_path()])
        return Command([*words, *launch.native_arguments(lacking)], environment)

    return Launcher(
        "binary", command, has_http=lambda _: "--http-port" not in lacking, lacking=lambda: lacking
    )


def _output_of(*words: str) -> str:
    try:
        result = subprocess.run(words, capture_output=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (result.stderr + result.stdout).decode(errors="replace")


def _install_packages(server: ServerSpec) -> str:
    """Install the packages, and return a `.pth` file that joins them to the server's own."""
    # The Python backend takes its packages from the first python3 on PATH.
    answer = _output_of("python3", "-I", "-c", packages.QUESTION)
    python = packages.ServerPython.from_answer(answer, "this server, the first on PATH")
    return packages.path_file_text(packages.install(server.packages, python), python.site_folders)


def _python_with(path_file: str, folder: Path) -> Path:
    """Make a virtual environment of python3 that reads `path_file`, and return its `bin` folder."""
    try:
        run_setup(["python3", "-m", "venv", "--without-pip", str(folder)])
    except EnvironmentProblem as error:
        raise EnvironmentProblem(
            f"python3 cannot make an environment for --runtime-package:\n{error}\n"
            "Install its venv module, or install the packages in the server itself."
        ) from error
    for site in folder.glob("lib/python*/site-packages"):
        (site / packages.PATH_FILE).write_text(path_file)
    return folder / "bin"


def _with_poplar(installed: Path, files: dict[str, Path], folder: Path) -> Path:
    (folder / "poplar").mkdir(parents=True)
    for backend in installed.glob("*"):
        (folder / backend.name).symlink_to(backend)
    for name, path in files.items():
        (folder / "poplar" / name).symlink_to(path)
    return folder
