"""Import what the decode loop needs from the wheels that an exported version carries."""

import importlib
import importlib.metadata
import importlib.util
import platform
import sys
import tempfile
import zipfile
from pathlib import Path

from .settings import FILTERS_FILE

WHEELS_FOLDER = "wheels"
# NumPy is not among them, since the Python backend cannot run without its own.
CARRIED = ("onnxruntime", "tokenizers")
# Each comes before those that import it.
CARRIED_FOR_SOUND = ("cffi", "typing_extensions", "soundfile", "soxr")
_MODULES = {"cffi": "_cffi_backend"}


def import_carried(version: Path) -> None:
    """Import each package from its wheel, unless the server's own will serve as well."""
    hears = (version / FILTERS_FILE).exists()
    for package in (*CARRIED, *(CARRIED_FOR_SOUND if hears else ())):
        wheel = next(filter(_fits, (version / WHEELS_FOLDER).glob(f"{package}-*.whl")), None)
        if importlib.util.find_spec(package) and not (wheel and _is_other_release(package, wheel)):
            continue
        if wheel is None:
            raise ModuleNotFoundError(
                f"No module named '{package}', and the model carries no wheel of it for Python "
                f"{platform.python_version()} on {platform.machine()}"
            )
        # The repository may be read-only. A loaded library needs its file no longer, so nothing
        # is left behind when the server is killed.
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
            sys.path.insert(0, folder)
            importlib.import_module(_MODULES.get(package, package))
            sys.path.remove(folder)


def _is_other_release(package: str, wheel: Path) -> bool:
    try:
        return importlib.metadata.version(package) != wheel.name.split("-")[1]
    except importlib.metadata.PackageNotFoundError:
        # It is a build under another name, such as onnxruntime-gpu, which someone chose.
        return False


def _fits(wheel: Path) -> bool:
    python, abi, platforms = wheel.stem.split("-")[-3:]
    if abi == "none":
        return platforms.endswith(("any", platform.machine()))
    built_for = int(python.removeprefix("cp3"))
    running = sys.version_info.minor
    loads = built_for <= running if abi == "abi3" else built_for == running
    return loads and platforms.endswith(platform.machine())
