"""The loop that keeps a model under load, whatever its requests are and however they are sent."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tritonproof.errors import RequestFailed

_TICK_SECONDS = 0.05

# Takes the numbers of a client and of a payload, sends the payload, and waits for the response.
Send = Callable[[int, int], Any]


@dataclass(frozen=True)
class Load:
    """How many payloads are cycled through, and at what pace."""

    payloads: int
    # In an open loop, any requests beyond these wait their turn, and the wait counts as latency.
    in_flight: int
    seed: int
    # Requests a second for an open loop. None sends the next as soon as one is answered.
    rate: float | None = None


class TimedResponse(NamedTuple):
    """A good response, with the times at which its request was due, was sent and was answered."""

    payload: int
    due: float
    sent: float
    received: float
    response: Any

    @property
    def latency(self) -> float:
        """It counts from when the request was due, so that a stall cannot hide its victims."""
        return self.received - self.due


@dataclass
class Tick:
    """What a loop has seen since its last report, which it gives about 20 times a second."""

    answers: list[TimedResponse] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    # How long the requests that were never sent had been due.
    abandoned: list[float] = field(default_factory=list)
    in_flight: int = 0
    # How far behind its schedule the oldest waiting request is.
    backlog: float = 0.0
    seconds: float = 0.0
    # The CPU time of the whole process, and that without the thread which reads the ticks.
    cpu_seconds: float = 0.0
    sending_cpu_seconds: float = 0.0
    # A worker process sends these in place of every response: some that are unlike any before
    # them, with their payloads, and how many responses were sampled or equal to one that was.
    samples: list[tuple[int, Any]] = field(default_factory=list)
    covered: int = 0


class LoadLoop:
    """Sends requests from one thread for each that may be in flight. It runs once."""

    def __init__(self, send: Send, load: Load) -> None:
        self._send = send
        self._load = load
        self._random = random.Random(load.seed)
        self._payload = self._random.randrange(load.payloads)
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._failure: BaseException | None = None
        self._tick = Tick()
        # By client, when the request that it is waiting on was sent.
        self._sent: dict[int, float] = {}
        self._next_due = 0.0

    def ticks(self) -> Generator[Tick, None, None]:
        """Start the load and yield its reports. After `stop`, they end with the last response.

        A request that the model refuses is counted. Any other error is raised here.
        """
        before = _clocks()
        self._next_due = time.monotonic()
        # Unlike an executor's threads, these do not hold up Ctrl-C.
        threads = [
            threading.Thread(target=self._run_client, args=[client], daemon=True)
            for client in range(self._load.in_flight)
        ]
        try:
            for thread in threads:
                thread.start()
            while threads:
                threads[0].join(_TICK_SECONDS)
                threads = [thread for thread in threads if thread.is_alive()]
                if self._failure:
                    raise self._failure
                tick = self._take_tick()
                now = _clocks()
                tick.seconds = now.wall - before.wall
                tick.cpu_seconds = now.process - before.process
                tick.sending_cpu_seconds = tick.cpu_seconds - (now.thread - before.thread)
                before = now
                yield tick
        finally:
            self._stopped.set()

    def stop(self) -> None:
        """Start no more requests."""
        with self._lock:
            now = time.monotonic()
            while self._load.rate and not self._stopped.is_set() and self._next_due < now:
                self._tick.abandoned.append(now - self._next_due)
                self._next_due += self._random.expovariate(self._load.rate)
            self._stopped.set()

    def _run_client(self, client: int) -> None:
        try:
            while not self._stopped.is_set():
                payload, due = self._next_request()
                if self._load.rate and self._stopped.wait(due - time.monotonic()):
                    return
                self._exchange(client, payload, due)
        except BaseException as error:
            self._failure = error
            self._stopped.set()

    def _next_request(self) -> tuple[int, float]:
        """Return the next payload of the cycle, and when it is due."""
        with self._lock:
            self._payload = (self._payload + 1) % self._load.payloads
            if not self._load.rate:
                return self._payload, time.monotonic()
            due = self._next_due
            self._next_due += self._random.expovariate(self._load.rate)
            return self._payload, due

    def _exchange(self, client: int, payload: int, due: float) -> None:
        with self._lock:
            sent = self._sent[client] = time.monotonic()
        try:
            response = self._send(client, payload)
        except RequestFailed as error:
            with self._lock:
                del self._sent[client]
                self._tick.errors[str(error)[:300]] += 1
        else:
            with self._lock:
                del self._sent[client]
                self._tick.answers.append(
                    TimedResponse(payload, due, sent, time.monotonic(), response)
                )

    def _take_tick(self) -> Tick:
        with self._lock:
            tick, self._tick = self._tick, Tick()
            now = time.monotonic()
            tick.in_flight = len(self._sent)
            tick.backlog = now - min(self._sent.values(), default=now)
            if self._load.rate:
                tick.backlog += max(now - self._next_due, 0)
        return tick


class _Clocks(NamedTuple):
    wall: float
    process: float
    thread: float


def _clocks() -> _Clocks:
    return _Clocks(time.monotonic(), time.process_time(), time.thread_time())
