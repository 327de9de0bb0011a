"""Run a server under its supervisor, read its log, and clear what dead runs have left."""

import fcntl
import json
import os
import secrets
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from tritonproof.files import cache_folder
from tritonproof.serving.inside import supervisor
from tritonproof.serving.launch import Command

LEASE = "lease"
_LOG_TAIL_BYTES = 64 << 10
# A healthy server on a machine with no GPU logs these.
_HARMLESS = ("CudaDriverHelper", "NVML", "pinned system memory", "CUDA memory pool", "CUDA driver")
# The name of a load of ours that is meant to fail.
MARKER_MODEL = "tritonproof-marker"


def hold_lease(path: Path) -> int:
    """Lock the lease file. The server runs while anyone has the returned descriptor open."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


class ServerLog:
    """The log and the exit status that a supervisor writes in a server's run folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "triton.log"

    def exit_status(self) -> str | None:
        """Return the server's exit status, or None while it runs."""
        with suppress(FileNotFoundError):
            return (self.folder / "status").read_text() or None
        return None if self.folder.exists() else "unknown"

    def size(self) -> int:
        """Return the log's length in bytes, which `lines` takes as a place to start."""
        return self.path.stat().st_size if self.path.exists() else 0

    def lines(self, since: int = 0) -> list[str]:
        """Return the latest lines after byte `since`, without the harmless ones about GPUs."""
        try:
            with self.path.open("rb") as file:
                file.seek(max(since, self.size() - _LOG_TAIL_BYTES))
                lines = file.read().decode(errors="replace").splitlines()
        except FileNotFoundError:
            return []
        hidden = (*_HARMLESS, MARKER_MODEL)
        return [line for line in lines if line.strip() and not any(s in line for s in hidden)]

    def tail(self, count: int = 10) -> str:
        """Return the last lines, indented for an error message."""
        # Start-up prints tables of every option, which explain no failure.
        lines = [line for line in self.lines() if not line.startswith(("+-", "| "))]
        return "\n".join(f"  {line[:400]}" for line in lines[-count:])


class ServerProcess:
    """A server and the supervisor that ends it when its last user is gone."""

    def __init__(self, command_for: Callable[[Path], Command], shared_lease: Path | None) -> None:
        """With a `shared_lease`, which the caller holds, the server can outlive this process."""
        folder, alive = _new_run_folder()
        self.log = ServerLog(folder)
        lease = shared_lease or folder / LEASE
        self._lease: int | None = None if shared_lease else hold_lease(lease)
        try:
            command = command_for(folder)
            job = {"command": command.words, "grace": command.grace, "lease": str(lease)}
            (folder / "job.json").write_text(json.dumps(job))
            with self.log.path.open("ab") as log:
                # Its own session keeps the terminal's Ctrl-C from reaching it first.
                self._supervisor = subprocess.Popen(
                    [sys.executable, "-I", "-S", supervisor.__file__, str(folder)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=command.environment,
                    pass_fds=[alive],
                    start_new_session=True,
                )
        finally:
            os.close(alive)

    def exit_status(self) -> str | None:
        """Return the server's exit status, or None while it and its supervisor run."""
        return self.log.exit_status() or (None if self._supervisor.poll() is None else "unknown")

    def disown(self) -> None:
        """Stop watching the server, which then ends when the shared lease is free."""
        threading.Thread(target=self._supervisor.wait, daemon=True).start()

    def stop(self) -> None:
        """End the server, wait for it, and remove its folder and shared memory."""
        if self._lease is not None:
            os.close(self._lease)
            self._lease = None
        # The lease alone would do, unless a forked child of ours has a copy of it.
        self._supervisor.terminate()
        self._supervisor.wait()
        _clear(self.log.folder)


def is_supervised(folder: Path) -> bool:
    """Return whether the supervisor of a run folder is still alive."""
    try:
        os.close(_lock_alive(folder))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _new_run_folder() -> tuple[Path, int]:
    """Return a new folder, and a lock on it that the supervisor inherits to show that it lives."""
    runs = cache_folder("servers")
    with FileLock(runs / "sweep.lock"):
        for folder in runs.glob("tritonproof-*"):
            if not is_supervised(folder):
                _clear(folder)
        folder = runs / f"tritonproof-{secrets.token_hex(6)}"
        folder.mkdir(mode=0o700)
        return folder, _lock_alive(folder)


def _lock_alive(folder: Path) -> int:
    descriptor = os.open(folder / "alive", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _clear(folder: Path) -> None:
    supervisor.clear_leftovers(folder.name)
    shutil.rmtree(folder, ignore_errors=True)
