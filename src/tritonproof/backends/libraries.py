"""Install a backend's runtime on first use, for this Python or for the embedded server's."""

import platform
import shutil
import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from filelock import FileLock

from tritonproof.backends import fil, openvino, pytorch
from tritonproof.errors import EnvironmentProblem
from tritonproof.files import cache_folder, fingerprint, scratch_folder
from tritonproof.installing import run_pip
from tritonproof.progress import log

BACKENDS = {"pytorch": pytorch, "openvino": openvino, "fil": fil}
# These are installed without their other dependencies, which are NumPy and OpenVINO's telemetry.
_PINS = {
    "openvino": ("openvino==2026.5.1",),
    "treelite": ("treelite==4.8.1", "scipy==1.17.1", "packaging==26.4"),
}
_OWN_PYTHON = ".".join(platform.python_version_tuple()[:2])


def folder_of(library: str, python_version: str) -> Path:
    """Return the folder to put last on that Python's path, whether or not it is filled yet."""
    own = find_spec(library) if library == "torch" and python_version == _OWN_PYTHON else None
    if own and own.origin:
        # A second torch would take gigabytes, and this one runs under NumPy 1 too.
        return Path(own.origin).parents[1]
    return cache_folder("packages") / fingerprint([_requirements(library), python_version])[:16]


def release_of(library: str) -> str:
    """Return the release of a runtime that is installed for the embedded server."""
    return _requirements(library)[0].partition("==")[2]


def install(library: str, python: Path | str, python_version: str) -> Path:
    """Fill that folder, unless that was done before, and return it."""
    folder = folder_of(library, python_version)
    if folder.exists():
        return folder
    with FileLock(folder.with_suffix(".lock")), scratch_folder() as work:
        if not folder.exists():
            log.info("Installing %s, once", library)
            flags = ["--no-compile", f"--target={work / 'site'}"]
            if library in _PINS:
                flags.append("--no-deps")
            try:
                run_pip(["--python", str(python), "install"], flags, _requirements(library))
            except EnvironmentProblem as error:
                raise EnvironmentProblem(
                    f"Cannot install {library}:\n{error}\nCheck the network and pip's settings."
                ) from error
            shutil.move(work / "site", folder)
    return folder


def imported(library: str) -> ModuleType:
    """Import a runtime here. One that the user has installed goes first."""
    if find_spec(library) is None:
        sys.path.append(str(install(library, sys.executable, _OWN_PYTHON)))
    return import_module(library)


def _requirements(library: str) -> tuple[str, ...]:
    return _PINS.get(library) or (f"{library}=={version(library).partition('+')[0]}",)
