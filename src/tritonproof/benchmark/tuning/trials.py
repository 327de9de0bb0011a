"""Measure candidates on a scratch server: the most that each serves under the latency bound."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from tritonproof.benchmark.gates import client_may_explain_p99, p99_of
from tritonproof.benchmark.level import Level
from tritonproof.benchmark.sweep import LoadSource
from tritonproof.benchmark.tuning.scratch import copy_changed
from tritonproof.benchmark.tuning.space import CandidateConfig
from tritonproof.benchmark.workload import Workload
from tritonproof.core.results import Json
from tritonproof.deployments import deployment_on
from tritonproof.errors import LoadRefused, RequestFailed, SignatureMismatch
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.serving.managed import ManagedServer

ROUNDS = 5
_MOST_LEVELS = 4
# The next load aims at this share of the bound, since a p99 is noisy.
_AIM = 0.85
# With several requests waiting a server is busy, so one that is this far behind stays behind.
_HOPELESS = 0.7


@dataclass(frozen=True)
class Figures:
    """What one candidate served at its best load. A throughput of 0 means that none would do."""

    throughput: float
    latency_ms: Json = field(default_factory=dict)
    clients: int = 1
    # Why it is out of the running, if it is.
    problem: str | None = None
    # True if the throughput, or the problem, may be the client's and not the model's.
    client_bound: bool = False
    # The throughput in each of the final rounds.
    rounds: tuple[float, ...] = ()


@dataclass
class Trials:
    """Loads each candidate under a name of its own, so that several can take turns."""

    server: ManagedServer
    root: Path
    # The model at each precision, outside the server's repository.
    sources: Mapping[str | None, ModelFolder]
    workload: Workload
    bound_ms: float
    most_clients: int
    rows: int | None = None
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def measure(self, candidate: CandidateConfig, leader: Figures | None) -> Figures:
        """Find the candidate's best load, starting at the leader's."""
        try:
            with self.loaded(candidate) as load:
                return self._best_load(load, leader)
        except (LoadRefused, RequestFailed, SignatureMismatch) as error:
            return Figures(0, problem=f"it does not serve: {' '.join(str(error).split()):.200}")

    def compare(
        self, finalists: Mapping[CandidateConfig, Figures]
    ) -> dict[CandidateConfig, Figures]:
        """Measure the finalists in alternating rounds, and return each one's medians."""
        seen: dict[CandidateConfig, list[Figures]] = {candidate: [] for candidate in finalists}
        with ExitStack() as stack:
            loads = {candidate: stack.enter_context(self.loaded(candidate)) for candidate in seen}
            for number in range(ROUNDS):
                # The order turns about, so that a drift in the machine's speed favours none.
                order = list(reversed(seen)) if number % 2 else list(seen)
                for candidate in order:
                    clients = finalists[candidate].clients
                    seen[candidate].append(self._under_bound(loads[candidate], clients))
        return {candidate: _medians(rounds) for candidate, rounds in seen.items()}

    @contextmanager
    def loaded(self, candidate: CandidateConfig) -> Iterator[LoadSource]:
        """Serve the candidate for the `with` block, and yield what puts it under load."""
        prefix = f"c{next(self._numbers)}."
        source = self.sources[candidate.precision]
        name = copy_changed(source, self.root, candidate.changes, lambda own: prefix + own).name
        workload = self.workload
        try:
            self.server.load(name)
            _, client = workload.connect(deployment_on(self.server, name, None))
            self.rows, requests = next(iter(workload.requests(client).items()))
            yield workload.load_source(client, requests)
        finally:
            # A Python backend idles for a second or more as it stops, so the next load overlaps.
            self.server.start_unloading(name)

    def at(self, load: LoadSource, clients: int) -> Figures:
        """Measure with that many requests in flight."""
        measured = load.measure(Level(self.rows or 1, "async", clients))
        result = measured.result
        figures = Figures(result["throughput"], result["latency_ms"], clients)
        if measured.errors:
            message = " ".join(measured.errors.most_common(1)[0][0].split())
            return replace(figures, throughput=0, problem=f"requests fail: {message:.200}")
        if p99_of(result) > self.bound_ms:
            problem = "its p99 is over the bound"
            client_bound = client_may_explain_p99(result, self.bound_ms)
            return replace(figures, throughput=0, problem=problem, client_bound=client_bound)
        return replace(figures, client_bound=result["client_bound"])

    def _best_load(self, load: LoadSource, leader: Figures | None) -> Figures:
        tried = [self._under_bound(load, leader.clients if leader else 1)]
        while tried[-1].throughput and len(tried) < _MOST_LEVELS:
            last = tried[-1]
            more = self._clients_for(last)
            is_busy = last.clients > 2 and last.latency_ms["p99"] > self.bound_ms / 2
            is_hopeless = leader and is_busy and last.throughput < _HOPELESS * leader.throughput
            if is_hopeless or more < 1.25 * last.clients:
                break
            tried.append(self.at(load, more))
            if not tried[-1].throughput and (middle := (last.clients + more) // 2) > last.clients:
                tried.append(self.at(load, middle))
        return max(tried, key=lambda each: each.throughput)

    def _under_bound(self, load: LoadSource, clients: int) -> Figures:
        """Measure at that load, and at lighter ones until one keeps the bound."""
        while not (figures := self.at(load, clients)).throughput and clients > 1:
            clients = min(self._clients_for(figures), clients - 1)
        return figures

    def _clients_for(self, figures: Figures) -> int:
        """On a busy server, latency grows in step with the requests that are in flight."""
        p99 = figures.latency_ms.get("p99") or math.inf
        share = _AIM * self.bound_ms / p99
        if figures.problem:
            share = min(share, _AIM)
        return max(min(int(figures.clients * share), self.most_clients), 1)


def _medians(rounds: Sequence[Figures]) -> Figures:
    middle = statistics.median_low(each.throughput for each in rounds)
    typical = next(each for each in rounds if each.throughput == middle)
    return replace(typical, rounds=tuple(each.throughput for each in rounds))
