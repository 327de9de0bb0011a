"""Set up the private environment that holds NVIDIA's tritonserver, NumPy 1 and ONNX Runtime."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from tritonproof.errors import EnvironmentProblem
from tritonproof.files import cache_folder, fingerprint, replace_text
from tritonproof.installing import run_setup
from tritonproof.progress import log
from tritonproof.serving import script_lines
from tritonproof.serving.interpreter import Interpreter, find_interpreter, require_platform
from tritonproof.serving.packages import (
    REQUIREMENTS,
    embedded_pins,
    require_requirements,
)

_LOCK_SECONDS = 1800
_BYTECODE_RULE = Path(__file__).parent / "inside/bytecode.py"
_PATH_FILE_TEXT = f"import tritonproof_bytecode\n{script_lines.PATH_FILE_TEXT}"


@dataclass(frozen=True)
class Runtime:
    """A virtual environment in the cache folder, from which the embedded server runs."""

    folder: Path
    interpreter: Interpreter
    packages: tuple[str, ...]

    @classmethod
    def locate(cls, packages: Sequence[str]) -> "Runtime":
        """Return the runtime for these extra packages, whether or not it is installed yet.

        Each set of packages has a runtime of its own, so that none changes under a server.
        """
        require_platform()
        require_requirements(packages)
        interpreter = find_interpreter()
        key = fingerprint([REQUIREMENTS.read_text(), interpreter.executable, sorted(packages)])
        return cls(cache_folder("runtimes") / key[:16], interpreter, tuple(packages))

    @property
    def site_packages(self) -> Path:
        return self.folder / f"lib/python{self.interpreter.version}/site-packages"

    @property
    def triton_home(self) -> Path:
        return self.site_packages / "pytriton/tritonserver"

    @property
    def binary(self) -> Path:
        return self.triton_home / "bin/tritonserver"

    def version_of(self, package: str) -> str:
        """Return the installed version of a package, or "missing"."""
        found = sorted(self.site_packages.glob(f"{package}-*.dist-info"))
        return found[0].stem.partition("-")[2] if found else "missing"

    def environment(self) -> dict[str, str]:
        """Return the environment variables under which the server uses this runtime alone."""
        # The Python backend ignores PYTHONPATH. It finds its packages by the first Python on PATH.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
        libraries = [str(self.folder / "libpython"), os.environ.get("LD_LIBRARY_PATH")]
        return inherited | {
            "PATH": os.pathsep.join([str(self.folder / "bin"), *os.get_exec_path()]),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
            "PYTHONNOUSERSITE": "1",
            "PYTHONUTF8": "1",
            # Its ONNX Runtime is the CPU build, so a GPU instance would be one in name only.
            "CUDA_VISIBLE_DEVICES": "",
        }

    @property
    def is_installed(self) -> bool:
        return self._proof.exists() and self.binary.exists()

    def ensure(
        self, prove: Callable[["Runtime"], None], wheels: Path | None = None, force: bool = False
    ) -> None:
        """Install the runtime once, and call `prove` on it whenever its packages have changed."""
        if self._is_proved() and not force:
            return
        try:
            with FileLock(self.folder.with_suffix(".lock"), timeout=_LOCK_SECONDS):
                if force or not self.is_installed:
                    self._install(wheels)
                if not self._is_proved():
                    shutil.copyfile(_BYTECODE_RULE, self.site_packages / "tritonproof_bytecode.py")
                    self._path_file.write_text(_PATH_FILE_TEXT)
                    prove(self)
                    replace_text(self._proof, self._contents(), self.folder / "proof.new")
        except Timeout as error:
            raise EnvironmentProblem(
                f"Another process has been setting up {self.folder} for {_LOCK_SECONDS} s. Stop it."
            ) from error

    def download(self, folder: Path) -> None:
        """Save the wheels from which `ensure` can install on a like machine with no network."""
        target = ["download", "--dest", str(folder)]
        self._pip(*target, "--no-deps", "--require-hashes", "-r", str(REQUIREMENTS))
        if self.packages:
            self._pip(*target, *self._pins(), *self.packages)

    @property
    def _proof(self) -> Path:
        return self.folder / "proof"

    @property
    def _path_file(self) -> Path:
        return self.site_packages / "tritonproof-bytecode.pth"

    def _is_proved(self) -> bool:
        if not (self.is_installed and self._path_file.exists()):
            return False
        is_current = self._path_file.read_text() == _PATH_FILE_TEXT
        return is_current and self._proof.read_text() == self._contents()

    def _contents(self) -> str:
        return "\n".join(sorted(path.name for path in self.site_packages.glob("*.dist-info")))

    def _install(self, wheels: Path | None) -> None:
        log.info("Setting up Triton in %s, once", self.folder)
        shutil.rmtree(self.folder, ignore_errors=True)
        _run([str(self.interpreter.executable), "-m", "venv", "--without-pip", str(self.folder)])
        install = ["install", "--no-compile"]
        install += ["--no-index", "--find-links", str(wheels)] if wheels else []
        self._pip(*install, "--no-deps", "--require-hashes", "-r", str(REQUIREMENTS))
        if self.packages:
            self._pip(*install, *self._pins(), *self.packages)

        stub = "triton_python_backend_stub"
        installed = self.triton_home / "backends/python" / stub
        shutil.copy(
            self.triton_home / "python_backend_stubs" / self.interpreter.version / stub, installed
        )
        for program in (installed, self.binary):
            program.chmod(0o755)
        # Only this one library, since the rest of its folder could shadow the system's.
        (self.folder / "libpython").mkdir()
        (self.folder / "libpython" / self.interpreter.library.name).symlink_to(
            self.interpreter.library
        )

    def _pins(self) -> list[str]:
        return [embedded_pins()[name].split()[0] for name in ("numpy", "onnxruntime")]

    def _pip(self, *arguments: str) -> None:
        python = str(self.folder / "bin/python")
        _run([sys.executable, "-m", "pip", "--python", python, "--quiet", "--no-input", *arguments])


def _run(command: list[str]) -> None:
    try:
        run_setup(command)
    except EnvironmentProblem as error:
        raise EnvironmentProblem(
            f"Cannot set up the Triton runtime:\n{error}\nCheck the network, pip's settings and "
            "'server.packages'. With no network, use `tritonproof provision --wheels DIR`."
        ) from error
