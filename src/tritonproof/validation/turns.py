"""Let several validations share one process, with only one of them computing at a time.

They share a reference and its caches, which are not safe for threads. Each gives way to the others
while it waits for its own server, and that is where a run against a remote server spends its time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from threading import Lock
from typing import TypeVar

from tritonproof.threads import in_background

Result = TypeVar("Result")

_TURN: ContextVar["Lock | None"] = ContextVar("turn", default=None)


def run_in_turns(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run all the calls, and return their results in order."""
    turn = Lock()

    def run(call: Callable[[], Result]) -> Result:
        _TURN.set(turn)
        with turn:
            return call()

    return [wait() for wait in [in_background(partial(run, call)) for call in calls]]


@contextmanager
def giving_way() -> Iterator[None]:
    """Let the others run during a block that only waits for a server."""
    turn = _TURN.get()
    if turn is None:
        yield
        return
    turn.release()
    try:
        yield
    finally:
        turn.acquire()
