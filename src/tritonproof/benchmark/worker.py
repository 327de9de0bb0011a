"""The process that generates load. It reads a Job, and writes Ticks until its input closes."""

import os
import pickle
import random
import select
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from tritonproof.benchmark.transports import Ended, Transport

_TICK_SECONDS = 0.05
# Past this, an open loop's requests wait here, and the wait counts as latency.
OPEN_LOOP_IN_FLIGHT = 128
_SAMPLES_PER_TICK = 16
_MAX_SAMPLES = 1000


@dataclass(frozen=True)
class Job:
    """The load that one worker generates. `payloads` is how many requests its transport holds."""

    transport: Transport
    payloads: int
    connections: int
    in_flight: int
    # Requests a second for an open loop. None sends the next as soon as one is answered.
    rate: float | None
    seed: int
    timeout: float
    keep_responses: bool


@dataclass
class Tick:
    """What a worker has seen since its last report, which it sends about 20 times a second."""

    # When each good response came, and its latency in seconds.
    answered: list[tuple[float, float]] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    # Responses unlike any before them, with the payload that they answer.
    samples: list[tuple[int, Any]] = field(default_factory=list)
    # Responses that were sampled, or equal to one that was.
    covered: int = 0
    # How long the requests that were never sent had been due.
    abandoned: list[float] = field(default_factory=list)
    # How far behind its schedule the oldest waiting request is.
    backlog: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    lost: str | None = None


class _Loop:
    def __init__(self, job: Job, out: BinaryIO) -> None:
        self._job = job
        self._out = out
        self._random = random.Random(job.seed)
        self._payload = self._random.randrange(job.payloads)
        self._free = list(range(job.in_flight))
        self._sent: dict[int, float] = {}
        self._seen: set[int] = set()
        self._tick = Tick()
        self._due = self._tick_started = time.monotonic()
        self._cpu = time.process_time()

    def run(self) -> None:
        """Send requests until told to stop, and then wait for those in flight."""
        job = self._job
        stopped = False
        try:
            job.transport.open(job.connections, job.in_flight)
            self._due = time.monotonic()
            while not stopped or self._sent:
                pause = _TICK_SECONDS if stopped else self._send_due()
                for ended in job.transport.wait(pause):
                    self._record(ended)
                if time.monotonic() - self._tick_started >= _TICK_SECONDS:
                    self._report()
                    if not stopped and select.select([sys.stdin], [], [], 0)[0]:
                        stopped = True
                        self._abandon()
        except OSError as error:
            self._tick.lost = str(error)
            self._sent.clear()
        self._report()

    def _send_due(self) -> float:
        """Send every request that is due, and return the seconds until the next one is."""
        job = self._job
        now = time.monotonic()
        while self._free and (job.rate is None or self._due <= now):
            slot = self._free.pop()
            self._sent[slot] = now
            self._payload = (self._payload + 1) % job.payloads
            # An open loop counts from when the request was due, so a stall cannot hide its victims.
            tag = (slot, self._payload, self._due if job.rate else now)
            job.transport.start(slot % job.connections, self._payload, tag)
            if job.rate:
                self._due += self._random.expovariate(job.rate)
        return min(self._due - now, _TICK_SECONDS) if job.rate and self._free else _TICK_SECONDS

    def _record(self, ended: Ended) -> None:
        (slot, payload, since), response = ended
        now = time.monotonic()
        tick = self._tick
        del self._sent[slot]
        self._free.append(slot)
        if isinstance(response, str):
            tick.errors[response[:300]] += 1
            return
        tick.answered.append((now, now - since))
        if self._job.keep_responses:
            key = hash((payload, response))
            room = len(tick.samples) < _SAMPLES_PER_TICK and len(self._seen) < _MAX_SAMPLES
            if key not in self._seen and room:
                self._seen.add(key)
                tick.samples.append((payload, response))
            tick.covered += key in self._seen

    def _abandon(self) -> None:
        now = time.monotonic()
        while self._job.rate and self._due < now:
            self._tick.abandoned.append(now - self._due)
            self._due += self._random.expovariate(self._job.rate)

    def _report(self) -> None:
        now = time.monotonic()
        cpu = time.process_time()
        tick = self._tick
        waiting = now - min(self._sent.values(), default=now)
        if waiting > self._job.timeout:
            raise TimeoutError(f"no answer within {self._job.timeout:g} s")
        tick.backlog = waiting + (max(now - self._due, 0) if self._job.rate else 0)
        tick.seconds = now - self._tick_started
        tick.cpu_seconds = cpu - self._cpu
        pickle.dump(tick, self._out)
        self._out.flush()
        self._tick = Tick()
        self._tick_started = now
        self._cpu = cpu


def main() -> None:
    """Run the pickled Job on standard input, and write pickled Ticks to standard output."""
    with suppress(BrokenPipeError):
        _Loop(pickle.load(sys.stdin.buffer), sys.stdout.buffer).run()
    # Threads that wait on a lost server must not keep the process alive.
    os._exit(0)
