"""Run pip, and the other commands that set packages up."""

import os
import subprocess
import sys
from collections.abc import Sequence

from tritonproof import progress
from tritonproof.errors import EnvironmentProblem


def run_pip(*parts: Sequence[str]) -> None:
    """Run pip with the words of all the parts. Raises EnvironmentProblem with its last lines."""
    run_setup(
        [sys.executable, "-m", "pip", "--quiet", "--no-input", *(w for p in parts for w in p)]
    )


def run_setup(command: Sequence[str]) -> None:
    """Run a command that sets packages up. Raises EnvironmentProblem with its last lines."""
    # On PYTHONPATH, the caller's NumPy 2 would look to pip as if it were installed in the target.
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    with progress.waiting("Installing packages", about=command[-1], announce=False):
        result = subprocess.run(
            command, capture_output=True, text=True, env=environment, check=False
        )
    if result.returncode:
        lines = (result.stderr or result.stdout).strip().splitlines()
        raise EnvironmentProblem("\n".join(f"  {line}" for line in lines[-6:]))
