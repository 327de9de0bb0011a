"""Install `server.packages` for the Python of a server that is not ours.

The packages go into the cache folder, and the server's own installation is never changed. A `.pth`
file, which Python reads at start, then puts that folder first on its path.
"""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tritonproof.errors import EnvironmentProblem, InputError
from tritonproof.files import cache_folder, fingerprint, scratch_folder
from tritonproof.installing import run_pip
from tritonproof.progress import log

REQUIREMENTS = Path(__file__).with_name("runtime-requirements.txt")
PATH_FILE = "tritonproof-packages.pth"
# A server's Python runs this, and prints the fields of `ServerPython`.
QUESTION = """
import importlib.metadata, json, platform, site
numpy = [each.version for each in importlib.metadata.distributions(name="numpy")]
print(json.dumps({
    "version": ".".join(platform.python_version_tuple()[:2]),
    "machine": platform.machine(),
    "glibc": [int(part) for part in platform.libc_ver()[1].split(".")[:2]],
    "numpy": numpy[0] if numpy else None,
    "site_folders": site.getsitepackages(),
}))
"""


@dataclass(frozen=True)
class ServerPython:
    """The Python that a server's Python backend embeds."""

    version: str
    machine: str
    glibc: Sequence[int]
    numpy: str | None
    site_folders: Sequence[str]

    @classmethod
    def from_answer(cls, output: str, place: str) -> "ServerPython":
        """Read what `QUESTION` printed. `place` names the server in an error."""
        last_line = "".join(output.strip().splitlines()[-1:])
        try:
            return cls(**json.loads(last_line))
        except (ValueError, TypeError) as error:
            raise EnvironmentProblem(
                f"--runtime-package needs the python3 of {place}, which did not run: "
                f"{last_line or 'it printed nothing'}. Leave the packages out, or use another."
            ) from error


def embedded_pins() -> dict[str, str]:
    """Return the embedded server's requirement for each of its packages, with its hashes."""
    lines = REQUIREMENTS.read_text().replace("\\\n", "").splitlines()
    return {match[1]: line for line in lines if (match := re.match(r"([\w-]+)==", line))}


def require_requirements(packages: Sequence[str]) -> None:
    """Refuse a package that pip would take for one of its options."""
    if options := [package for package in packages if package.startswith("-")]:
        raise InputError(f"'{options[0]}' is not a package. List requirements, such as 'a==1'.")


def install(packages: Sequence[str], python: ServerPython) -> Path:
    """Return a folder that holds wheels of `packages` for that Python, installing them once."""
    require_requirements(packages)
    # A bare name gets no later release than the embedded server has, which models were tried on.
    limits = {name: pin.split()[0].replace("==", "<=") for name, pin in embedded_pins().items()}
    wanted = sorted(limits.get(package, package) for package in packages if package != "numpy")
    # The Python backend returns wrong tensors under a NumPy that it was not built for.
    wanted.append(f"numpy=={python.numpy}" if python.numpy else limits["numpy"])
    flags = target_flags(python.version, python.machine, python.glibc)
    folder = cache_folder("packages") / fingerprint([wanted, flags])[:16]
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            log.info("Installing %s for the server's Python, once", ", ".join(packages))
            with scratch_folder() as work:
                try:
                    run_pip(["install", "--no-compile", f"--target={work / 'site'}"], flags, wanted)
                except EnvironmentProblem as error:
                    raise EnvironmentProblem(
                        f"Cannot install {', '.join(packages)} for the server's Python "
                        f"{python.version} and NumPy {python.numpy}:\n{error}\nCheck the names, "
                        "the network and pip's settings. A package with no wheel must be "
                        "installed in the server itself."
                    ) from error
                shutil.move(work / "site", folder)
    return folder


def path_file_text(first: Path | str, after: Sequence[str] = ()) -> str:
    """Return a `.pth` file that puts `first` ahead of the installed packages, and adds `after`."""
    steps = [f"sys.path.insert(0, {str(first)!a})"]
    steps += [f"site.addsitedir({folder!a})" for folder in (str(first), *after)]
    return f"import site, sys; {'; '.join(steps)}\n"


def target_flags(version: str, machine: str, glibc: Sequence[int]) -> list[str]:
    """Return the flags that make pip choose wheels for another Linux system's Python."""
    # pip does not work out the older tags that a newer C library also loads.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, glibc[1] + 1))]
    platforms = [f"--platform={tag}_{machine}" for tag in reversed(tags)]
    return [f"--python-version={version}", "--only-binary=:all:", *platforms]
