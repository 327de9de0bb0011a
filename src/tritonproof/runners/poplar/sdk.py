"""Find the SDK's Python, and talk to the worker that runs under it."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from tritonproof.errors import EnvironmentProblem, ExportFailed

SDK_VARIABLE = "POPLAR_SDK_ENABLED"
EXECUTABLE = "executable.popef"
# What the worker compiled from, kept so that the poptorch reference can load the same.
JOB_FILE = "poptorch.json"
_WORKER = Path(__file__).with_name("worker.py")
_ADVICE = (
    "Source the Poplar SDK's `enable` script, install its poptorch wheel, torch 2.0.1, "
    "transformers 4.29 and safetensors under Python 3.8, and name that Python with --poplar-python."
)


class WorkerProcess:
    """Our end of the pipes to a running worker."""

    def __init__(self, process: "subprocess.Popen[str]", log: IO[bytes]) -> None:
        self._process = process
        self._log = log

    def call(self, command: str, **arguments: Any) -> Any:
        """Send one command and return its result, or raise the worker's error as one of ours."""
        assert self._process.stdout
        with suppress(BrokenPipeError):
            print(
                json.dumps([command, arguments], default=str), file=self._process.stdin, flush=True
            )
        line = self._process.stdout.readline()
        if not line:
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            raise EnvironmentProblem(f"The PopTorch worker ended: {''.join(last) or 'killed'}.")
        reply = json.loads(line)
        if "error" in reply:
            kind = EnvironmentProblem if reply["of_machine"] else ExportFailed
            raise kind(f"PopTorch could not {command} the model: {reply['error'].strip():.1500}")
        return reply["result"]


@contextmanager
def running_worker(python: str) -> Iterator[WorkerProcess]:
    """Run the worker under that Python for the `with` block."""
    # The IPU Model is a simulator, which cannot save an executable.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("POPTORCH_IPU_MODEL")}
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                [python, str(_WORKER)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=environment,
            )
        except OSError as error:
            raise EnvironmentProblem(f"Cannot run {python}: {error.strerror}.") from error
        try:
            yield WorkerProcess(process, log)
        finally:
            process.kill()
            process.communicate()


def find_python(given: Path | None) -> tuple[str, dict[str, str]]:
    """Return a Python that has poptorch, and the versions of its libraries."""
    if given is None and not os.environ.get(SDK_VARIABLE):
        raise EnvironmentProblem(f"PopEF needs the Poplar SDK, and none is enabled. {_ADVICE}")
    found = (shutil.which(name) for name in ("python3.8", "python3", "python"))
    problem = "There is no Python on PATH."
    for python in [str(given)] if given else dict.fromkeys(filter(None, found)):
        try:
            return python, _versions(python)
        except EnvironmentProblem as error:
            problem = f"{python}: {error}"
    raise EnvironmentProblem(f"PopEF needs a Python with poptorch. {problem} {_ADVICE}")


@cache
def _versions(python: str) -> dict[str, str]:
    with running_worker(python) as worker:
        return worker.call("versions")
