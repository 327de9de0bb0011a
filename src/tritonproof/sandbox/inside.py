"""This script runs inside the sandbox, and executes one program.

Standard input holds a token, a line of limits, and the program. The token is written back only if
the program ran to its end, so an early exit is no pass.
"""

import os
import resource
import sys


def main() -> None:
    """Apply the limits, run the program, and write the token or the name of its exception."""
    token, limits, program = sys.stdin.buffer.read().split(b"\n", 2)
    seconds, memory = map(int, limits.split())
    for limit, value in (
        (resource.RLIMIT_AS, memory),
        (resource.RLIMIT_CPU, seconds),
        (resource.RLIMIT_FSIZE, 16 << 20),
        (resource.RLIMIT_NOFILE, 64),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(limit, (value, value))
    report = os.dup(1)
    write = os.write
    leave = os._exit
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    write(report, b"started\n")
    try:
        exec(compile(program, "completion", "exec"), {"__name__": "completion"})
    except BaseException as error:
        write(report, type(error).__name__.encode())
    else:
        write(report, token)
    leave(0)


main()
