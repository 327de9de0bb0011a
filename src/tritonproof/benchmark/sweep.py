"""Measure every level that the spec asks for, search for the highest rate, and apply the gates."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from tritonproof.benchmark import gates
from tritonproof.benchmark.level import Level, Measurement
from tritonproof.core.results import CheckResult, Diagnosis, Json
from tritonproof.errors import InputError, QueueFull
from tritonproof.progress import waiting
from tritonproof.reports.performance import CLIENT_BOUND_NOTE
from tritonproof.reports.wording import counted
from tritonproof.spec.fields import BenchmarkSpec
from tritonproof.tensors import Capacity
from tritonproof.triton.client import inference_error

DEFAULT_CLIENTS = (1, 4, 8)
_SEARCH_STEPS = 5

# Takes the batch size and what was measured at it.
Inspect = Callable[[int, Measurement], None]


class LoadSource(Protocol):
    """This is anything that can put a model under load."""

    def measure(self, level: Level) -> Measurement:
        """Hold the model at one level of load until its figures are steady."""


def batch_sizes(settings: BenchmarkSpec, capacity: Capacity) -> tuple[int, ...]:
    """Return the batch sizes to measure, and refuse any that the model does not take."""
    sizes = settings.batch_sizes or (capacity.max_rows if capacity.fixed_rows else 1,)
    for size in sizes:
        if size > capacity.max_rows or (capacity.fixed_rows and size != capacity.max_rows):
            bound = "exactly" if capacity.fixed_rows else "at most"
            raise InputError(
                f"The model takes {bound} {counted(capacity.max_rows, 'row')}, not {size}. "
                "Change --batch-size."
            )
    return tuple(dict.fromkeys(sizes))


class Sweep:
    """This measures the levels of one benchmark, one after another."""

    def __init__(
        self,
        settings: BenchmarkSpec,
        generators: Mapping[int, LoadSource],
        baseline: gates.Baseline | None,
        inspect: Inspect | None = None,
    ) -> None:
        """`generators` are by batch size. `inspect` sees each measurement, between levels."""
        self._settings = settings
        self._generators = generators
        self._baseline = baseline
        self._inspect = inspect
        self._errors: Counter[str] = Counter()
        self._measured: list[Json] = []

    def run(self) -> list[CheckResult]:
        """Return the results of the error check and the gates. The first holds the figures."""
        levels = self._levels()
        if self._baseline:
            gates.require_shared_level(self._baseline, levels)
        asked = [self._measure(level) for level in levels]
        checks = list(gates.check_gates(asked, self._settings, self._baseline))
        if self._settings.latency_bound:
            checks.append(self._search(asked))
        notes: tuple[str, ...] = ()
        if any(result["client_bound"] for result in self._measured):
            notes = (CLIENT_BOUND_NOTE,)
        errors = replace(
            self._error_check(asked),
            sections={"benchmark": self._measured},
            notes=notes,
            diagnosis=Diagnosis("serving", "It shows under load."),
        )
        # The last failure is the headline, and errors explain a missed gate.
        return [*checks, errors] if errors.status == "fail" else [errors, *checks]

    def _levels(self) -> list[Level]:
        settings = self._settings
        # The search needs to know what the server can do at most.
        only_open = settings.rates and not settings.latency_bound
        clients = settings.clients or (() if only_open else DEFAULT_CLIENTS)
        levels = []
        for size in self._generators:
            levels += [Level(size, kind, n) for kind in settings.request_types for n in clients]
            levels += [Level(size, "poisson", rate=rate) for rate in settings.rates]
        return list(dict.fromkeys(levels))

    def _measure(self, level: Level) -> Json:
        with waiting(f"Measuring {level}"):
            measurement = self._generators[level.batch_size].measure(level)
        self._errors += measurement.errors
        if self._inspect:
            self._inspect(level.batch_size, measurement)
        self._measured.append(measurement.result)
        return measurement.result

    def _search(self, asked: Sequence[Json]) -> CheckResult:
        bound = self._settings.latency_bound or 0
        best = max(asked, key=lambda result: result["throughput"])
        low = 0.0
        high = 1.1 * best["throughput"]
        if not high:
            return gates.highest_rate_gate([], self._measured, bound)
        for _ in range(_SEARCH_STEPS):
            rate = float(f"{(low + high) / 2:.3g}")
            result = self._measure(Level(best["batch_size"], "poisson", rate=rate))
            low, high = (rate, high) if gates.p99_of(result) <= bound else (low, rate)
        return gates.highest_rate_gate(self._measured[len(asked) :], self._measured, bound)

    def _error_check(self, asked: Sequence[Json]) -> CheckResult:
        sent = sum(result["requests"] + result["errors"] for result in self._measured)
        faults = Counter(
            {m: n for m, n in self._errors.items() if not isinstance(inference_error(m), QueueFull)}
        )
        if not faults and not all(result["throughput"] for result in asked):
            return CheckResult(
                "errors", "fail", "at some load, the scheduler shed every request", sent
            )
        if not faults:
            shed = self._errors.total()
            detail = f"none, but the scheduler shed {shed:,}" if shed else "no request failed"
            return CheckResult("errors", "pass", detail, sent)
        message = " ".join(faults.most_common(1)[0][0].split())
        detail = f"{counted(faults.total(), 'request')} failed under load: {message}"
        return CheckResult("errors", "fail", detail, sent)
