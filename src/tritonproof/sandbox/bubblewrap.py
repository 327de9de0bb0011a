"""Run Python programs under bubblewrap, with no network, no files of the user's and hard limits."""

import errno
import math
import os
import platform
import secrets
import select
import shutil
import struct
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from tritonproof.errors import EnvironmentProblem

PASSED = "passed"
_INSIDE = Path(__file__).with_name("inside.py")
_STARTED = b"started\n"
_START_SECONDS = 30
_MAX_OUTPUT = 4096
_ADVICE = (
    "Install it with `apt install bubblewrap` or `micromamba install bubblewrap`, on Linux with "
    "user namespaces. In Docker, add `--security-opt seccomp=unconfined`."
)
# The audit number of each machine, and its calls that make a process, a thread, or memory
# that no address-space limit counts: clone, clone3, fork, vfork, unshare, memfd, shmget, msgget.
_FORBIDDEN_CALLS = {
    "x86_64": (0xC000003E, (56, 435, 57, 58, 272, 319, 29, 68)),
    "aarch64": (0xC00000B7, (220, 435, 97, 279, 194, 186)),
}


class Sandbox:
    """Runs Python programs, each in a new sandbox with limits on its time and memory."""

    def __init__(self, timeout: float, memory_mb: int) -> None:
        """Run a trial program first, so that a broken sandbox is not taken for wrong code."""
        program = shutil.which("bwrap")
        if program is None or platform.machine() not in _FORBIDDEN_CALLS:
            raise EnvironmentProblem(
                f"Generated code runs only in bubblewrap, and there is none. {_ADVICE}"
            )
        self._program = program
        self._timeout = timeout
        self._limits = f"{math.ceil(timeout) + 1} {memory_mb << 20}"
        self._arguments = _arguments()
        if (result := self.run("import collections, hashlib, math, random, re, typing")) != PASSED:
            raise EnvironmentProblem(
                f"Python does not work in the sandbox: {result}. Raise its limits."
            )

    def run(self, program: str) -> str:
        """Run a program. Return PASSED if it reached its end, or else why it did not."""
        token = secrets.token_hex(16)
        rules = os.memfd_create("seccomp")
        source = os.memfd_create("program")
        try:
            os.pwrite(rules, _seccomp_filter(), 0)
            os.pwrite(source, f"{token}\n{self._limits}\n{program}".encode(errors="replace"), 0)
            with subprocess.Popen(
                [self._program, "--seccomp", str(rules), *self._arguments],
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[rules],
                env={},
            ) as process:
                assert process.stdout
                try:
                    output = self._read(process.stdout.fileno())
                finally:
                    process.kill()
        finally:
            os.close(rules)
            os.close(source)
        if output is None:
            return "timed out"
        return PASSED if output == token else f"failed: {output or 'it exited early':.60}"

    def _read(self, pipe: int) -> str | None:
        """Return the sandbox's output, or None if the program ran out of time.

        The clock starts when the program does, so a busy machine's slow start fails nothing.
        """
        data = b""
        deadline = time.monotonic() + _START_SECONDS
        waiting = select.poll()
        waiting.register(pipe, select.POLLIN)
        while (ready := waiting.poll(max(deadline - time.monotonic(), 0) * 1000)) and len(
            data
        ) < _MAX_OUTPUT:
            if not (chunk := os.read(pipe, _MAX_OUTPUT)):
                break
            if _STARTED not in data:
                deadline = time.monotonic() + self._timeout
            data += chunk
        if _STARTED not in data:
            reason = data.decode(errors="replace").strip() or "it did not start"
            raise EnvironmentProblem(f"bubblewrap does not work here: {reason:.300}. {_ADVICE}")
        return data.partition(_STARTED)[2].decode(errors="replace") if ready else None


def _arguments() -> list[str]:
    """Return bubblewrap's arguments, which expose only system libraries and this Python."""
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    libraries = Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib").resolve()
    shared = [] if libraries.is_relative_to("/usr/lib") else sorted(libraries.glob("lib*.so*"))
    wanted = (
        "libpython",
        "libssl",
        "libcrypto",
        "libz",
        "libffi",
        "libexpat",
        "libbz2",
        "liblzma",
        "libmpdec",
    )
    visible = ["/usr/lib", "/usr/lib64", "/lib", "/lib64", python, standard]
    visible += [path for path in shared if path.name.startswith(wanted)]
    arguments = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    arguments += ["--size", str(64 << 20), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for path in map(str, visible):
        arguments += ["--ro-bind-try", path, path]
    if (packages := standard / "site-packages").is_dir():
        arguments += ["--tmpfs", str(packages), "--remount-ro", str(packages)]
    for device in ("/dev/null", "/dev/urandom"):
        arguments += ["--dev-bind", device, device]
    arguments += ["--remount-ro", "/", "--setenv", "LD_LIBRARY_PATH", str(libraries)]
    return [*arguments, str(python), "-I", "-S", "-B", "-c", _INSIDE.read_text()]


def _seccomp_filter() -> bytes:
    """Return a classic BPF program that refuses the forbidden system calls.

    A limit on processes would not bind root, so making one is refused outright.
    """
    load = 0x20
    if_equal = 0x15
    if_at_least = 0x35
    finish = 0x06
    allow = 0x7FFF0000
    refuse = 0x00050000 | errno.EPERM
    machine, calls = _FORBIDDEN_CALLS[platform.machine()]
    # Jumps count the instructions to skip. Numbers from 2**30 are x86's second table of calls.
    steps = [(load, 0, 0, 4), (if_equal, 0, len(calls) + 3, machine), (load, 0, 0, 0)]
    steps.append((if_at_least, len(calls) + 1, 0, 1 << 30))
    steps += [(if_equal, len(calls) - index, 0, call) for index, call in enumerate(calls)]
    steps += [(finish, 0, 0, allow), (finish, 0, 0, refuse)]
    return b"".join(struct.pack("=HBBI", *step) for step in steps)
