"""Report progress, as a bar on a terminal and as plain lines in a log.

Nothing is shown unless the `tritonproof` logger is set to INFO.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tritonproof.errors import EnvironmentProblem
from tritonproof.files import cache_folder, fingerprint
from tritonproof.redaction import redact

SECONDS_BEFORE_FIRST_LINE = 2.0
SECONDS_BETWEEN_LINES = 15.0


def _redacted(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    return True


log = logging.getLogger("tritonproof")
log.addFilter(_redacted)
# What shows each step that is under way, with the innermost last.
_under_way: list[Callable[[], object]] = []


@contextmanager
def counting(
    label: str, total: int, unit: str, announce: bool = True
) -> Iterator[Callable[[int], object]]:
    """Show progress towards `total`, and yield a function to call with each amount finished."""
    if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from tqdm import tqdm

        with (
            tqdm(desc=label, total=total, unit=f" {unit}", leave=False) as bar,
            _repeating(bar.refresh, 1, 1),
        ):
            yield bar.update
        return

    done = 0
    started = advanced = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, advanced
        done += amount
        advanced = time.monotonic()

    def show() -> None:
        expected = (advanced - started) * total / done if done else None
        log.info("%s: %d of %d %s, %s", label, done, total, unit, _times(started, expected))

    if announce:
        log.info("%s: %d %s", label, total, unit)
    with _repeating(show, SECONDS_BEFORE_FIRST_LINE, SECONDS_BETWEEN_LINES):
        yield advance


@contextmanager
def waiting(label: str, about: str = "", announce: bool = True) -> Iterator[None]:
    """Show that a step with nothing to count goes on. Its last time here is its estimate.

    `about` tells it from steps of the same label that take another time, such as another model's.
    It says nothing while a step inside it is shown.
    """
    if not log.isEnabledFor(logging.INFO):
        yield
        return
    name = fingerprint([label, about])
    started = time.monotonic()

    def show() -> None:
        if _under_way[-1] is not show:
            return
        expected = None
        with suppress(EnvironmentProblem, OSError, ValueError):
            expected = float((cache_folder("durations") / name).read_text())
        log.info("%s: %s", label, _times(started, expected))

    if announce:
        log.info("%s", label)
    with _repeating(show, SECONDS_BEFORE_FIRST_LINE, SECONDS_BETWEEN_LINES):
        yield
    seconds = time.monotonic() - started
    if seconds > SECONDS_BEFORE_FIRST_LINE:
        with suppress(EnvironmentProblem, OSError):
            (cache_folder("durations") / name).write_text(str(seconds))


def _times(started: float, expected: float | None) -> str:
    spent = time.monotonic() - started
    if expected is None or expected < spent:
        return f"{spent:.0f} s so far"
    return f"{spent:.0f} s so far, about {max(expected - spent, 1):.0f} s left"


@contextmanager
def _repeating(show: Callable[[], object], first: float, later: float) -> Iterator[None]:
    """Call `show` from a thread, since the step itself may be inside one long call."""
    if not log.isEnabledFor(logging.INFO):
        yield
        return
    ended = threading.Event()

    def repeat() -> None:
        pause = first
        while not ended.wait(pause):
            show()
            pause = later

    thread = threading.Thread(target=repeat, daemon=True)
    _under_way.append(show)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        _under_way.remove(show)
