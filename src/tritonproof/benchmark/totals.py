"""Add up the reports of a load loop, and tell whether the client was what limited the figures."""

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tritonproof.benchmark.loop import Tick, TimedResponse
from tritonproof.core.results import Json

# Python runs one thread at a time, so in a process this busy, requests queue for the interpreter.
CLIENT_SATURATED = 0.7
# Past this share of a request's time, or of the server's cores, a client shows in the figures.
CLIENT_BOUND = 0.2
_PERCENTILES = (50, 90, 95, 99)


@dataclass
class Totals:
    """The sum of some ticks. Its seconds are summed over the processes that they came from."""

    answers: list[TimedResponse] = field(default_factory=list)
    abandoned: list[float] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    samples: list[tuple[int, Any]] = field(default_factory=list)
    covered: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    sending_cpu_seconds: float = 0.0

    def add(self, tick: Tick) -> None:
        """Count one more tick."""
        self.answers += tick.answers
        self.abandoned += tick.abandoned
        self.errors += tick.errors
        self.samples += tick.samples
        self.covered += tick.covered
        self.seconds += tick.seconds
        self.cpu_seconds += tick.cpu_seconds
        self.sending_cpu_seconds += tick.sending_cpu_seconds

    @property
    def latencies(self) -> list[float]:
        """A request that was never sent counts with the time that it had waited."""
        return [answer.latency for answer in self.answers] + self.abandoned

    @property
    def busy(self) -> float:
        """The share of the time in which a process was computing."""
        return self.cpu_seconds / max(self.seconds, 1e-9)

    def client_figures(self, processes: int, server_is_local: bool) -> Json:
        """Return the report's keys on how much of what was measured is the client's own work."""
        share = cpu_per_request = 0.0
        if self.answers:
            cpu_per_request = self.sending_cpu_seconds / (len(self.answers) + self.errors.total())
            # Other work on the machine stretches most latencies, but not the client's CPU time.
            share = cpu_per_request / float(np.percentile(self.latencies, 10))
        if server_is_local:
            share = max(share, self.busy * processes / usable_cores())
        return {
            "processes": processes,
            "client_busy": self.busy,
            "client_cpu_ms": 1000 * cpu_per_request,
            "client_share": share,
            "client_bound": self.busy > CLIENT_SATURATED or share > CLIENT_BOUND,
        }


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def latency_figures(latencies: list[float]) -> dict[str, float | None]:
    """Return the percentiles and the mean in milliseconds, of latencies in seconds."""
    milliseconds = np.array(latencies) * 1000
    figures = {
        f"p{p}": float(np.percentile(milliseconds, p)) if latencies else None for p in _PERCENTILES
    }
    return figures | {"mean": float(milliseconds.mean()) if latencies else None}
