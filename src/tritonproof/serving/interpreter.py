"""Find or fetch a Python that Triton's Python backend can embed."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tritonproof.errors import EnvironmentProblem
from tritonproof.files import cache_folder
from tritonproof.progress import waiting

PYTHON_VARIABLE = "TRITONPROOF_RUNTIME_PYTHON"
# The pinned ONNX Runtime starts at 3.11, and NumPy 1 ends at 3.12.
VERSIONS = ("3.12", "3.11")
MIN_GLIBC = (2, 35)
ELSEWHERE = "Use a container (--launcher docker --image IMAGE), or a running server (--url)."

_QUESTION = (
    "import json, sys, sysconfig; print(json.dumps(['%d.%d' % sys.version_info[:2], "
    "sys._base_executable, sysconfig.get_config_var('LIBDIR'), sys.base_prefix + '/lib']))"
)


@dataclass(frozen=True)
class Interpreter:
    """A Python program, with its minor version and its shared libpython."""

    executable: Path
    version: str
    library: Path


def require_platform() -> None:
    """Refuse a machine on which the embedded Triton cannot run."""
    name, glibc = platform.libc_ver()
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        found = f"{platform.system()} on {platform.machine()}"
    elif name != "glibc" or tuple(map(int, glibc.split(".")[:2])) < MIN_GLIBC:
        found = f"{name or 'another C library'} {glibc}".strip()
    else:
        return
    raise EnvironmentProblem(
        "The embedded Triton needs x86_64 or aarch64 Linux with glibc 2.35 or later, and this is "
        f"{found}. {ELSEWHERE}"
    )


def find_interpreter() -> Interpreter:
    """Return the Python that the user names, or one that is installed, or one that is fetched."""
    if chosen := os.environ.get(PYTHON_VARIABLE):
        if interpreter := _inspect(chosen):
            return interpreter
        raise EnvironmentProblem(
            f"{PYTHON_VARIABLE} names {chosen}, which is not Python 3.11 or 3.12 with a shared "
            "libpython. Change it or unset it."
        )
    for search in (installed_pythons, _fetched_pythons):
        for candidate in search():
            if interpreter := _inspect(candidate):
                return interpreter
    raise EnvironmentProblem(
        "The embedded Triton needs Python 3.11 or 3.12 with a shared libpython, and none was "
        "found. Install one (libpython3.11 on Debian), put uv or micromamba on PATH so that one "
        f"can be fetched, or name one in {PYTHON_VARIABLE}. {ELSEWHERE}"
    )


def installed_pythons() -> Iterator[str | Path]:
    """Yield the places where a suitable Python may be, starting with the running one."""
    yield sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for version in VERSIONS:
        yield from (Path(folder, f"python{version}") for folder in os.get_exec_path())
        yield from sorted(pyenv.glob(f"versions/{version}.*/bin/python"))


def _fetched_pythons() -> Iterator[str | Path]:
    home = cache_folder("pythons")
    wanted = VERSIONS[0]
    conda = ["create", "--yes", "--prefix", str(home / "conda"), "--override-channels"]
    conda += ["--channel", "conda-forge", f"python={wanted}"]
    fetchers = {
        "uv": ["python", "install", "--no-bin", "--install-dir", str(home), wanted],
        "micromamba": conda,
        "conda": conda,
    }
    with FileLock(home / "fetch.lock"):
        yield from sorted(home.glob(f"*/bin/python{wanted}"))
        for program, arguments in fetchers.items():
            if path := shutil.which(program):
                with waiting(f"Fetching Python {wanted} with {program}"):
                    subprocess.run([path, *arguments], capture_output=True, check=False)
                yield from sorted(home.glob(f"*/bin/python{wanted}"))


def _inspect(executable: str | Path) -> Interpreter | None:
    try:
        answer = subprocess.check_output(
            [executable, "-I", "-c", _QUESTION], stderr=subprocess.DEVNULL, timeout=30
        )
        version, base, *folders = json.loads(answer)
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
    if version not in VERSIONS:
        return None
    for folder in folders:
        library = Path(folder or "/", f"libpython{version}.so.1.0")
        if library.is_file():
            return Interpreter(Path(base).resolve(), version, library)
    return None
