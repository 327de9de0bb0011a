"""Cut a stream of responses into windows, and tell when three in a row agree."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

STABLE_WINDOWS = 3
STABLE_SPREAD = 0.10
_MIN_REQUESTS = 32
# A slow model's window closes at this many times the usual length, however few it holds.
_MAX_STRETCH = 10


@dataclass(frozen=True)
class Window:
    """The responses of one stretch of time. Latencies are in seconds."""

    requests: int
    seconds: float
    median_latency: float
    mean_latency: float

    @property
    def rate(self) -> float:
        return self.requests / self.seconds


def spread(values: Sequence[float]) -> float:
    """Return by what share the greatest value exceeds the least."""
    return max(values) / min(values) - 1


class Windows:
    """Groups responses into windows of at least `seconds`, and keeps those in `closed`."""

    def __init__(self, seconds: float, payloads: int, in_flight: int, least: int = 0) -> None:
        self.closed: list[Window] = []
        self._seconds = seconds
        self._payloads = payloads
        self._in_flight = in_flight
        self._least = least or max(_MIN_REQUESTS, 4 * in_flight)
        self._start = self._last = 0.0
        self._latencies: list[float] = []

    def begin(self, time: float) -> None:
        """Start the first window at `time`."""
        self._start = self._last = time

    def add(self, time: float, latency: float) -> None:
        """Record a response, and close the window if it is full.

        A window ends after whole cycles of the payloads, so that all windows hold the same work.
        """
        self._latencies.append(latency)
        self._last = max(self._last, time)
        count = len(self._latencies)
        elapsed = self._last - self._start
        full = count >= self._least and count % self._payloads == 0
        overdue = elapsed >= _MAX_STRETCH * self._seconds and count >= self._in_flight
        if (full and elapsed >= self._seconds) or overdue:
            median = statistics.median(self._latencies)
            mean = statistics.fmean(self._latencies)
            self.closed.append(Window(count, elapsed, median, mean))
            self._start = self._last
            self._latencies = []

    def are_enough(self, open_loop: bool, most: int) -> bool:
        """Say whether the last three windows agree, or `most` windows have closed."""
        disagreement = self.disagreement(open_loop)
        return (disagreement is not None and disagreement <= STABLE_SPREAD) or len(
            self.closed
        ) >= most

    def disagreement(self, open_loop: bool) -> float | None:
        """Return the spread among the last three windows, or None if there are fewer.

        An open loop's rate is given, so only its latency is compared.
        """
        last = self.closed[-STABLE_WINDOWS:]
        if len(last) < STABLE_WINDOWS:
            return None
        if open_loop:
            return spread([window.median_latency for window in last])
        return max(spread([w.rate for w in last]), spread([w.mean_latency for w in last]))
