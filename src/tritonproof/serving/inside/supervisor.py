"""Runs one server, and ends it when its last user is gone, however that user ended.

Users hold a shared lock on a lease file. The kernel drops a lock when its process dies, even by
SIGKILL, so getting the exclusive lock here means that nobody is left.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.02


def socket_folder(server_id: str) -> Path:
    """Return the place of a server's Unix socket, whose path may not be over 107 bytes long."""
    return Path("/tmp", server_id)


def clear_leftovers(server_id: str) -> None:
    """Remove a server's socket, and its Python backend's shared memory and environments."""
    shutil.rmtree(socket_folder(server_id), ignore_errors=True)
    for path in Path("/dev/shm").glob(f"{server_id}_*"):
        path.unlink(missing_ok=True)
    # The backend ignores TMPDIR. We have it unpack a file that is named by the id.
    for folder in Path("/tmp").glob("python_env_*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == os.geteuid() and any(folder.glob(f"*/{server_id}")):
                shutil.rmtree(folder)


def _stop(server: "subprocess.Popen[bytes]", grace: float, server_id: str) -> None:
    if grace and server.poll() is None:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(grace)
    # The group holds the Python backend's stubs too.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()
    clear_leftovers(server_id)


def _is_free(lease: int) -> bool:
    try:
        fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    fcntl.flock(lease, fcntl.LOCK_UN)
    return True


def main(folder: Path) -> None:
    """Run the job in a run folder until its lease is free, and then remove the folder."""
    job = json.loads((folder / "job.json").read_text())
    lease = os.open(job["lease"], os.O_RDWR)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())

    def die_with_parent() -> None:
        if sys.platform == "linux":
            ending = signal.SIGTERM if job["grace"] else signal.SIGKILL
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(ending))

    server = subprocess.Popen(job["command"], process_group=0, preexec_fn=die_with_parent)
    running = True
    try:
        while not _is_free(lease):
            if running and server.poll() is not None:
                running = False
                _stop(server, 0, folder.name)
                (folder / "status").write_text(str(server.returncode))
            time.sleep(_POLL_SECONDS)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if running:
            _stop(server, job["grace"], folder.name)
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
