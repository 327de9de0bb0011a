"""Measure one level of load: warm up, run windows until they agree, and sum up."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tritonproof.benchmark import server_times, worker_pool
from tritonproof.benchmark.loop import Load, Tick
from tritonproof.benchmark.totals import CLIENT_SATURATED, Totals, latency_figures, usable_cores
from tritonproof.benchmark.windows import STABLE_SPREAD, STABLE_WINDOWS, Windows
from tritonproof.benchmark.worker import Job
from tritonproof.core.binding import Binding
from tritonproof.core.deployment import TensorConnection
from tritonproof.core.results import Json
from tritonproof.deployments.served import ModelConnection
from tritonproof.errors import InputError, RequestFailed
from tritonproof.spec import Spec
from tritonproof.spec.fields import BenchmarkSpec
from tritonproof.tensors import Arrays
from tritonproof.triton.grpc_client import decode_bytes
from tritonproof.triton.model import TritonModel
from tritonproof.triton.sequences import SequenceModel

_OPEN_LOOP_IN_FLIGHT = 128
# An open loop this many windows behind will not catch up.
_HOPELESS_WINDOWS = 5


@dataclass(frozen=True)
class Level:
    """This is one load to measure: a batch size, and either a number of clients or a rate."""

    batch_size: int
    # "sync": a connection for each client. "async": all in flight on one. "poisson": an open loop.
    request_type: str
    clients: int | None = None
    # Samples a second.
    rate: float | None = None

    def __str__(self) -> str:
        load = f"{self.rate:.4g} a second" if self.rate else f"{self.clients} {self.request_type}"
        return f"{load}, batch {self.batch_size}"


@dataclass
class Measurement:
    """This holds what was seen at one level: its row of the report, errors and some responses."""

    result: Json
    errors: Counter[str]
    # Distinct responses, with the payload that each answers, and how many they stand for.
    samples: list[tuple[int, Any]]
    covered: int


@dataclass
class SteadyRun:
    """Follows a running load, and stops it once its windows agree or more would not help."""

    level: Level
    settings: BenchmarkSpec
    windows: Windows
    totals: Totals = field(default_factory=Totals)
    saturated: bool = False
    # Responses a second, up to when the load was stopped.
    rate: float = 0.0

    def follow(
        self, ticks: Iterator[Tick], stop: Callable[[], None], is_hopeless: Callable[[Tick], bool]
    ) -> None:
        """Read the ticks to their end. `is_hopeless` says that an open loop cannot catch up."""
        started = time.monotonic()
        self.windows.begin(started)
        for tick in ticks:
            self.totals.add(tick)
            for answer in tick.answers:
                self.windows.add(answer.received, answer.latency)
            self.saturated = bool(self.level.rate) and is_hopeless(tick)
            seconds = time.monotonic() - started
            if self.saturated or self._has_enough(seconds):
                self.rate = len(self.totals.answers) / seconds
                break
        stop()
        for tick in ticks:
            self.totals.add(tick)

    def figures(self) -> Json:
        """Return the report's keys that every kind of model fills in the same way."""
        latencies = self.totals.latencies
        spread = self.windows.disagreement(open_loop=bool(self.level.rate))
        return vars(self.level) | {
            "latency_ms": latency_figures(latencies),
            "requests": len(latencies),
            "stable": spread is not None and spread <= STABLE_SPREAD and not self.saturated,
            "spread": spread,
            "saturated": self.saturated,
        }

    def _has_enough(self, seconds: float) -> bool:
        # Windows hold good responses only, so a model that gives few would never fill one.
        is_failing = self.totals.errors.total() > len(self.totals.answers)
        if is_failing and seconds > STABLE_WINDOWS * self.settings.window:
            return True
        return self.windows.are_enough(bool(self.level.rate), self.settings.max_windows)


@dataclass(frozen=True)
class LoadTarget:
    """A model whose requests can be encoded beforehand, with the names that payloads are in."""

    model: TritonModel
    # None for payloads in the model's own names.
    binding: Binding | None = None

    @classmethod
    def of(cls, connection: TensorConnection) -> "LoadTarget":
        """Return the model behind a connection to a real server."""
        if not isinstance(connection, ModelConnection):
            raise InputError("Speeds are compared only over KServe's protocol. Run bench on each.")
        return cls(connection.model)

    def outgoing(self, inputs: Arrays) -> Arrays:
        """Put a payload into the model's names and types."""
        return self.binding.outgoing(inputs) if self.binding else inputs

    def incoming(self, outputs: Arrays) -> Arrays:
        """Put a response into the payloads' names."""
        return self.binding.incoming(outputs) if self.binding else outputs


class LoadGenerator:
    """This sends one list of payloads over and over, from worker processes."""

    def __init__(
        self,
        deployment: LoadTarget,
        payloads: Sequence[Arrays],
        spec: Spec,
        keep_responses: bool,
    ) -> None:
        self._deployment = deployment
        model = deployment.model
        self._model = model
        self._spec = spec
        self._keep_responses = keep_responses
        self._requests = [model.request(deployment.outgoing(payload)) for payload in payloads]
        # The mean number of steps, if each request is some whole sequences.
        self._steps = None
        if isinstance(model, SequenceModel):
            sequences = model.unthrottled(self._requests)
            self._steps = float(np.mean([len(each.sequences[0]) for each in sequences]))
            self._requests = list(sequences)

    def measure(self, level: Level) -> Measurement:
        """Measure one level, with more worker processes while they are the bottleneck."""
        most = min(level.clients or _OPEN_LOOP_IN_FLIGHT, usable_cores())
        processes = 1
        # Errors and responses count from the first request on, though the timings do not.
        seen = Totals()
        while (result := self._run(level, processes, processes < most, seen)) is None:
            processes = min(2 * processes, most)
        samples = [(payload, self._outputs(payload, raw)) for payload, raw in seen.samples]
        result["errors"] = seen.errors.total()
        if self._steps:
            result |= {"steps": self._steps, "steps_per_second": self._steps * result["throughput"]}
        return Measurement(result, seen.errors, samples, seen.covered)

    def _run(self, level: Level, processes: int, can_grow: bool, seen: Totals) -> Json | None:
        """Return the level's figures, or None if the warm-up shows that it needs more processes."""
        settings = self._spec.benchmark
        in_flight = level.clients or 1
        windows = Windows(settings.window, len(self._requests), in_flight)
        run = SteadyRun(level, settings, windows)

        def is_hopeless(tick: Tick) -> bool:
            """Far behind while answers still come, unlike in a single stall."""
            limit = _HOPELESS_WINDOWS * max(settings.window, 1)
            return bool(tick.answers and windows.closed and tick.backlog > limit)

        with worker_pool.running(self._jobs(level, processes)) as workers:
            ticks = _added_to(seen, workers.ticks())
            warm_up = self._warm_up(ticks, in_flight, processes)
            if can_grow and warm_up.busy > CLIENT_SATURATED:
                # A sequence that is cut off would hold its slot until Triton times it out.
                workers.stop()
                list(ticks)
                return None
            counters = server_times.read_counters(self._model)
            run.follow(_answered_after(time.monotonic(), ticks), workers.stop, is_hopeless)

        rate = run.rate
        settled = windows.closed[-STABLE_WINDOWS:]
        if settled and not level.rate:
            rate = sum(w.requests for w in settled) / sum(w.seconds for w in settled)
        return {
            **run.figures(),
            "throughput": rate * level.batch_size,
            **run.totals.client_figures(processes, self._model.client.endpoint.is_local),
            **server_times.averages(counters, server_times.read_counters(self._model)),
        }

    def _warm_up(self, ticks: Iterator[Tick], in_flight: int, processes: int) -> Totals:
        """Warm up from the first response on, so that the workers' own start is left out."""
        warm_up = Totals()
        least_seconds = processes * self._spec.benchmark.window / 2
        responses = 0
        for tick in ticks:
            if responses:
                warm_up.add(tick)
            responses += len(tick.answers) + tick.errors.total()
            if responses > in_flight and warm_up.seconds >= least_seconds:
                break
        return warm_up

    def _jobs(self, level: Level, processes: int) -> list[Job]:
        total = level.clients or _OPEN_LOOP_IN_FLIGHT
        shares = [(total + number) // processes for number in range(processes)]
        rate = level.rate / level.batch_size / processes if level.rate else None
        return [
            Job(
                self._model.client.endpoint,
                self._spec.server.request_timeout,
                self._requests,
                connections=share if level.request_type == "sync" else 1,
                load=Load(len(self._requests), share, self._spec.seed * processes + number, rate),
                keep_responses=self._keep_responses,
            )
            for number, share in enumerate(shares)
        ]

    def _outputs(self, payload: int, raw: Any) -> Arrays | RequestFailed:
        try:
            response = decode_bytes(raw) if isinstance(raw, bytes) else raw
            outputs = self._model.outputs(self._requests[payload], response)
            return self._deployment.incoming(outputs)
        except RequestFailed as error:
            return error


def _added_to(totals: Totals, ticks: Iterator[Tick]) -> Iterator[Tick]:
    for tick in ticks:
        totals.add(tick)
        yield tick


def _answered_after(start: float, ticks: Iterator[Tick]) -> Iterator[Tick]:
    """Leave out the responses of the warm-up, and with them the time of the ticks that hold any."""
    for tick in ticks:
        fresh = [each for each in tick.answers if each.received > start]
        yield tick if len(fresh) == len(tick.answers) else Tick(answers=fresh)
