"""Measure one level of load: warm up, run windows until they agree, and sum up."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tritonproof.benchmark import server_times, worker_pool
from tritonproof.benchmark.http2 import framed
from tritonproof.benchmark.transports import DirectGrpc, ThroughClient, Transport
from tritonproof.benchmark.windows import STABLE_SPREAD, STABLE_WINDOWS, Windows
from tritonproof.benchmark.worker import OPEN_LOOP_IN_FLIGHT, Job, Tick
from tritonproof.errors import RequestFailed, ServerError
from tritonproof.reports.results import Json
from tritonproof.spec import Spec
from tritonproof.tensors import Arrays
from tritonproof.triton.client import Request, inference_error
from tritonproof.triton.grpc_client import decode_bytes, encode_request
from tritonproof.triton.sequences import SequenceModel
from tritonproof.validation.tensors.deployment import TritonDeployment

# A worker that is busy for this share of the time limits what it measures.
CLIENT_BOUND = 0.7
# An open loop this many windows behind will not catch up.
_HOPELESS_WINDOWS = 5
_PERCENTILES = (50, 90, 95, 99)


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
class _Totals:
    latencies: list[float] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    samples: list[tuple[int, Any]] = field(default_factory=list)
    covered: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def add(self, tick: Tick) -> None:
        self.errors += tick.errors
        self.samples += tick.samples
        self.covered += tick.covered
        self.seconds += tick.seconds
        self.cpu_seconds += tick.cpu_seconds
        for message in tick.errors:
            if isinstance(problem := inference_error(message), ServerError):
                raise problem

    @property
    def busy(self) -> float:
        return self.cpu_seconds / max(self.seconds, 1e-9)


class LoadGenerator:
    """This sends one list of payloads over and over, from worker processes."""

    def __init__(
        self,
        deployment: TritonDeployment,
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
        endpoint = model.client.endpoint
        timeout = spec.server.request_timeout
        self._transport: Transport = ThroughClient(endpoint, timeout, self._requests)
        # Our own small HTTP/2 client is made for Triton itself, and anything may answer on a URL.
        are_plain = all(type(request) is Request for request in self._requests)
        if endpoint.protocol == "grpc" and deployment.managed and are_plain:
            messages = [framed(encode_request(r).SerializeToString()) for r in self._requests]
            self._transport = DirectGrpc(endpoint.host, endpoint.port, timeout, messages)

    def measure(self, level: Level) -> Measurement:
        """Measure one level, with more worker processes while they are the bottleneck."""
        most = min(level.clients or OPEN_LOOP_IN_FLIGHT, os.cpu_count() or 1)
        processes = 1
        totals = _Totals()
        while (result := self._run(level, processes, processes < most, totals)) is None:
            processes = min(2 * processes, most)
        samples = [(payload, self._outputs(payload, raw)) for payload, raw in totals.samples]
        result["errors"] = totals.errors.total()
        if self._steps:
            result |= {"steps": self._steps, "steps_per_second": self._steps * result["throughput"]}
        return Measurement(vars(level) | result, totals.errors, samples, totals.covered)

    def _run(self, level: Level, processes: int, can_grow: bool, totals: _Totals) -> Json | None:
        """Return the level's figures, or None if the warm-up shows that it needs more processes."""
        settings = self._spec.benchmark
        in_flight = level.clients or 1
        windows = Windows(settings.window, len(self._requests), in_flight)
        with worker_pool.running(self._jobs(level, processes)) as workers:
            ticks = workers.ticks()
            warm_up = self._warm_up(ticks, in_flight, processes, totals)
            if can_grow and warm_up.busy > CLIENT_BOUND:
                # A sequence that is cut off would hold its slot until Triton times it out.
                workers.stop()
                for tick in ticks:
                    totals.add(tick)
                return None
            counters = server_times.read_counters(self._model)
            measured = _Totals()
            started = time.monotonic()
            stopped = 0.0
            saturated = False
            windows.begin(started)
            for tick in ticks:
                totals.add(tick)
                measured.add(tick)
                fresh = [(at, latency) for at, latency in tick.answered if at > started]
                measured.latencies += [*(latency for _, latency in fresh), *tick.abandoned]
                if stopped:
                    continue
                for answer in fresh:
                    windows.add(*answer)
                saturated = self._is_hopeless(level, tick, windows)
                if saturated or self._has_enough(level, windows, measured, started):
                    stopped = time.monotonic()
                    answered = len(measured.latencies)
                    workers.stop()

        settled = windows.closed[-STABLE_WINDOWS:]
        rate = answered / (stopped - started)
        if settled and not level.rate:
            rate = sum(w.requests for w in settled) / sum(w.seconds for w in settled)
        disagreement = windows.disagreement(bool(level.rate))
        return {
            "throughput": rate * level.batch_size,
            "latency_ms": latency_figures(measured.latencies),
            "requests": len(measured.latencies),
            "stable": disagreement is not None and disagreement <= STABLE_SPREAD and not saturated,
            "spread": disagreement,
            "saturated": saturated,
            "processes": processes,
            "client_busy": measured.busy,
            "client_bound": measured.busy > CLIENT_BOUND,
            **server_times.averages(counters, server_times.read_counters(self._model)),
        }

    def _warm_up(
        self, ticks: Iterator[Tick], in_flight: int, processes: int, totals: _Totals
    ) -> _Totals:
        """Warm up from the first response on, so that the workers' own start is left out."""
        warm_up = _Totals()
        responses = 0
        for tick in ticks:
            totals.add(tick)
            if responses:
                warm_up.add(tick)
            responses += len(tick.answered) + tick.errors.total()
            if (
                responses > in_flight
                and warm_up.seconds >= processes * self._spec.benchmark.window / 2
            ):
                break
        return warm_up

    def _has_enough(
        self, level: Level, windows: Windows, measured: _Totals, started: float
    ) -> bool:
        settings = self._spec.benchmark
        # Windows hold good responses only, so a model that gives few would never fill one.
        failing = measured.errors.total() > len(measured.latencies)
        return windows.are_enough(bool(level.rate), settings.max_windows) or (
            failing and time.monotonic() - started > STABLE_WINDOWS * settings.window
        )

    def _is_hopeless(self, level: Level, tick: Tick, windows: Windows) -> bool:
        """Say whether the loop is far behind while answers still come, unlike a single stall."""
        limit = _HOPELESS_WINDOWS * max(self._spec.benchmark.window, 1)
        return bool(level.rate and tick.answered and windows.closed and tick.backlog > limit)

    def _jobs(self, level: Level, processes: int) -> list[Job]:
        total = level.clients or OPEN_LOOP_IN_FLIGHT
        shares = [(total + number) // processes for number in range(processes)]
        return [
            Job(
                self._transport,
                len(self._requests),
                connections=share if level.request_type == "sync" else 1,
                in_flight=share,
                rate=level.rate and level.rate / level.batch_size / processes,
                seed=self._spec.seed * processes + number,
                timeout=self._spec.server.request_timeout,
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


def latency_figures(latencies: list[float]) -> dict[str, float | None]:
    """Return the percentiles and the mean in milliseconds, of latencies in seconds."""
    milliseconds = np.array(latencies) * 1000
    figures = {
        f"p{p}": float(np.percentile(milliseconds, p)) if latencies else None for p in _PERCENTILES
    }
    return figures | {"mean": float(milliseconds.mean()) if latencies else None}
