"""Let one process at a time change a model. The kernel frees the lock of one that dies."""

import getpass
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from tritonproof.errors import EnvironmentProblem, InputError
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.progress import log

WAITING = "Waiting for %s, which is working on '%s'"


@contextmanager
def locked(folder: ModelFolder, timeout: float) -> Iterator[None]:
    """Hold the model's lock, after waiting up to `timeout` seconds for its present holder."""
    lock = FileLock(folder.side_file("lock"))
    note = folder.side_file("holder")
    try:
        folder.root.mkdir(parents=True, exist_ok=True)
        _acquire(lock, folder, timeout)
    except OSError as error:
        raise InputError(
            f"Cannot write to the repository {folder.root}: {error.strerror}. "
            "Mend its permissions, or choose another with --repository."
        ) from error
    try:
        with suppress(OSError):
            note.unlink(missing_ok=True)
            note.write_text(this_process())
        yield
    finally:
        with suppress(OSError):
            note.unlink()
        lock.release()


def _acquire(lock: FileLock, folder: ModelFolder, timeout: float) -> None:
    # The short first wait gives a new holder time to leave its note.
    first_wait = min(timeout, 0.5)
    with suppress(Timeout):
        lock.acquire(timeout=first_wait)
        return
    log.info(WAITING, _holder(folder), folder.name)
    try:
        lock.acquire(timeout=timeout - first_wait)
    except Timeout:
        raise still_locked(folder, timeout, _holder(folder)) from None


def still_locked(folder: ModelFolder, timeout: float, holder: str) -> EnvironmentProblem:
    """Return the error for a wait that has taken too long."""
    return EnvironmentProblem(
        f"'{folder.name}' is still locked after {timeout:g} s, by {holder}. "
        "Wait for it, stop it, or raise --lock-timeout."
    )


def _holder(folder: ModelFolder) -> str:
    with suppress(OSError, ValueError):
        return folder.side_file("holder").read_text() or "another process"
    return "another process"


def this_process() -> str:
    """Describe this process, for others that have to wait for it."""
    user = f"user {os.getuid()}"
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    since = time.strftime("%H:%M:%S UTC", time.gmtime())
    return f"process {os.getpid()} of {user} on {socket.gethostname()} (since {since})"
