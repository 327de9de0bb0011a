"""Report progress, as a bar on a terminal and as plain lines in a log.

Nothing is shown unless the `tritonproof` logger is set to INFO.
"""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tritonproof.redaction import redact

SECONDS_BETWEEN_LINES = 15


def _redacted(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    return True


log = logging.getLogger("tritonproof")
log.addFilter(_redacted)


@contextmanager
def counting(
    label: str, total: int, unit: str, announce: bool = True
) -> Iterator[Callable[[int], object]]:
    """Show progress towards `total`, and yield a function to call with each amount finished."""
    if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from tqdm import tqdm

        with tqdm(desc=label, total=total, unit=f" {unit}", leave=False) as bar:
            yield bar.update
        return

    done = 0
    last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %d of %d %s", label, done, total, unit)

    if announce:
        log.info("%s: %d %s", label, total, unit)
    yield advance
