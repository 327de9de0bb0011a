"""Puts load on a generating model, and times its first token, later tokens and whole answers."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tritonproof.benchmark import server_times
from tritonproof.benchmark.level import (
    CLIENT_BOUND,
    Level,
    Measurement,
    latency_figures,
)
from tritonproof.benchmark.windows import STABLE_SPREAD, STABLE_WINDOWS, Windows
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed
from tritonproof.runners.generation import Generation, Generator
from tritonproof.spec import Spec

# A request takes seconds, so a window cannot wait for as many as it does of tensors.
_MIN_REQUESTS = 4
# An open loop this far behind will not catch up.
_MAX_IN_FLIGHT = 64


@dataclass
class _Run:
    windows: Windows
    started: float = field(default_factory=time.perf_counter)
    # The payload, how late it was sent, its latency, and its rows.
    answers: list[tuple[int, float, float, list[Generation]]] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    lock: threading.Lock = field(default_factory=threading.Lock)
    over: threading.Event = field(default_factory=threading.Event)
    saturated: bool = False


class StreamingLoad:
    """Streams prompts from threads, which suffice since a token is far slower to make than read."""

    def __init__(
        self,
        generator: Generator,
        payloads: Sequence[tuple[str, ...]],
        settings: Settings,
        spec: Spec,
    ) -> None:
        self._generator = generator
        self._payloads = payloads
        self._settings = replace(settings, stream=True)
        self._spec = spec

    def measure(self, level: Level) -> Measurement:
        """Warm up with one request, and then hold that level of load until it is steady."""
        model = getattr(self._generator, "model", None)
        self._send(_Run(self._windows(level)), level, 0, time.perf_counter())
        counters = server_times.read_counters(model) if model else Counter()
        run = _Run(self._windows(level))
        cpu = time.process_time()
        run.windows.begin(run.started)
        self._drive(run, level)
        seconds = time.perf_counter() - run.started
        busy = (time.process_time() - cpu) / seconds
        rows = [(late, row) for _, late, _, made in run.answers for row in made]
        streams = "stream" not in self._generator.features.lacks
        disagreement = run.windows.disagreement(bool(level.rate))
        result = {
            "throughput": len(rows) / seconds,
            "latency_ms": latency_figures([latency for _, _, latency, _ in run.answers]),
            "first_token_ms": latency_figures(
                [late + row.arrivals[0] for late, row in rows if row.arrivals and streams]
            ),
            "between_tokens_ms": latency_figures(
                [float(gap) for _, row in rows for gap in np.diff(row.arrivals)]
            ),
            "tokens_per_second": sum(row.token_count or len(row.arrivals) for _, row in rows)
            / seconds,
            "requests": len(run.answers),
            "errors": run.errors.total(),
            "stable": disagreement is not None
            and disagreement <= STABLE_SPREAD
            and not run.saturated,
            "spread": disagreement,
            "saturated": run.saturated,
            "processes": 1,
            "client_busy": busy,
            "client_bound": busy > CLIENT_BOUND,
            **server_times.averages(
                counters, server_times.read_counters(model) if model else counters
            ),
        }
        distinct: dict[object, tuple[int, Any]] = {
            (n, *map(str, made)): (n, made) for n, _, _, made in run.answers
        }
        return Measurement(
            vars(level) | result, run.errors, list(distinct.values()), len(run.answers)
        )

    def _windows(self, level: Level) -> Windows:
        in_flight = level.clients or 1
        return Windows(
            self._spec.benchmark.window,
            len(self._payloads),
            in_flight,
            max(_MIN_REQUESTS, in_flight),
        )

    def _drive(self, run: _Run, level: Level) -> None:
        numbers = itertools.count()

        def closed_loop() -> None:
            while not run.over.is_set():
                self._send(run, level, next(numbers), time.perf_counter())

        with ThreadPoolExecutor(level.clients or _MAX_IN_FLIGHT) as threads:
            try:
                futures = [threads.submit(closed_loop) for _ in range(level.clients or 0)]
                due = run.started
                random = np.random.default_rng(self._spec.seed)
                while level.rate and not run.over.wait(max(due - time.perf_counter(), 0)):
                    futures = [each for each in futures if not each.done() or each.result()]
                    futures.append(threads.submit(self._send, run, level, next(numbers), due))
                    due += random.exponential(level.batch_size / level.rate)
                    if len(futures) >= _MAX_IN_FLIGHT:
                        run.saturated = True
                        break
                for future in futures:
                    future.result()
            finally:
                run.over.set()

    def _send(self, run: _Run, level: Level, number: int, due: float) -> None:
        payload = number % len(self._payloads)
        late = time.perf_counter() - due
        try:
            made = self._generator.generate(self._payloads[payload], self._settings)
        except RequestFailed as error:
            with run.lock:
                run.errors[str(error)] += 1
                if run.errors.total() > len(run.answers) + STABLE_WINDOWS:
                    run.over.set()
            return
        except BaseException:
            run.over.set()
            raise
        with run.lock:
            now = time.perf_counter()
            run.answers.append((payload, late, now - due, made))
            if not run.over.is_set():
                run.windows.add(now, now - due)
            if run.windows.are_enough(bool(level.rate), self._spec.benchmark.max_windows):
                run.over.set()
