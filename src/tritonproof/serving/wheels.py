"""Download the wheels that a generating model carries to servers whose Python has only NumPy."""

import platform
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from tritonproof.decoding.wheels import CARRIED
from tritonproof.files import cache_folder, fingerprint, scratch_folder
from tritonproof.installing import run_pip
from tritonproof.progress import log
from tritonproof.serving.interpreter import MIN_GLIBC, VERSIONS
from tritonproof.serving.packages import embedded_pins, target_flags


def fetch_wheels(packages: Sequence[str] = CARRIED) -> list[Path]:
    """Return the embedded server's own pinned wheels, for each Python that it runs on.

    They are downloaded once, into the cache folder. Raises EnvironmentProblem if pip fails.
    """
    pins = "".join(f"{embedded_pins()[name]}\n" for name in packages)
    # A model that is exported on a Mac is most likely bound for an x86 server.
    machine = platform.machine() if sys.platform == "linux" else "x86_64"
    folder = cache_folder("wheels") / fingerprint([pins, VERSIONS, machine])[:16]
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            log.info("Downloading %s for the model to carry, once", ", ".join(packages))
            with scratch_folder() as work:
                (work / "pins.txt").write_text(pins)
                for version in VERSIONS:
                    run_pip(
                        ["download", "--retries=1", "--no-deps", "--require-hashes"],
                        ["--requirement", str(work / "pins.txt"), "--dest", str(work / "wheels")],
                        target_flags(version, machine, MIN_GLIBC),
                    )
                shutil.move(work / "wheels", folder)
    return sorted(folder.glob("*.whl"))
