"""Measure a deployment and a reference server in alternating rounds, under a gentle load."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle

from tritonproof import progress
from tritonproof.benchmark import payloads
from tritonproof.benchmark.level import latency_figures
from tritonproof.errors import RequestFailed
from tritonproof.models.black_boxes.base import AsDeployed
from tritonproof.models.black_boxes.deployed import DeployedBox
from tritonproof.reports.results import CheckResult, Json
from tritonproof.tensors import Arrays
from tritonproof.triton.model import TritonModel
from tritonproof.triton.threads import in_background
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.deployment import GENTLE_LOAD
from tritonproof.validation.run import Validation
from tritonproof.validation.tensors.deployment import TensorDeployment

# If both sides are alike, one still wins all six rounds in about 3 runs of 100.
ROUNDS = 6
# A smaller difference is not named, however steady it is.
_LEAST_DIFFERENCE = 0.05


def with_speed_check(validation: Validation) -> Validation:
    """Add the comparison of speed to a validation, if its spec asks for one."""
    spec = validation.target.spec
    if not spec.compare_speed:
        return validation
    reference = validation.target.task.black_box
    if not isinstance(reference, DeployedBox):
        raise spec.mistake(
            "compare_speed",
            "--compare-speed needs a deployment on both sides. Give --reference URL, or measure "
            "this one alone with `bench`.",
        )
    return replace(validation, installed=[*validation.installed, SpeedCheck(reference)])


@dataclass
class SpeedCheck(Check):
    """Reports both sides' speed. It has no limit to meet, so it never fails."""

    reference: DeployedBox
    name: str = "speed"

    def run(self, context: CheckContext) -> CheckResult:
        spec = context.spec
        deployment = context.deployment
        assert isinstance(deployment, TensorDeployment)
        rows = deployment.codec.capacity.rows_for(1)
        drawn = payloads.from_examples(deployment.codec, context.examples, rows, spec.seed)
        ours = [deployment.outgoing(each) for each in drawn]
        as_deployed = AsDeployed(self.reference, deployment.signature, spec.name_map)
        # Each model has a client of its own, with its own headers and TLS settings.
        sides = {
            "reference": _Side(self.reference.model, list(map(as_deployed.own_inputs, ours))),
            "served": _Side(deployment.model, ours),
        }
        for name, side in sides.items():
            if error := side.warm_up():
                note = f"Speed was not compared, since the {name} model refuses a request: {error}."
                return CheckResult(self.name, "skipped", note, notes=(note,))
        levels = []
        for clients in sorted({1, spec.concurrency or GENTLE_LOAD.in_flight}):
            progress.log.info("Comparing speed with %d in flight", clients)
            levels.append(_compare(sides, clients, rows, spec.benchmark.window))
        sent = sum(level[s]["requests"] + level[s]["errors"] for level in levels for s in sides)
        detail = f"both sides were measured in {ROUNDS} alternating rounds at each load"
        return CheckResult(self.name, "pass", detail, sent, sections={"speed": levels})


@dataclass
class _Timings:
    """What one client saw in one round."""

    latencies: list[float] = field(default_factory=list)
    errors: int = 0
    seconds: float = 0.0


class _Side:
    """One of the two models, with its requests encoded beforehand."""

    def __init__(self, model: TritonModel, inputs: Sequence[Arrays]) -> None:
        self._client = model.client
        self._requests = [model.request(each) for each in inputs]

    def warm_up(self) -> RequestFailed | None:
        """Send each request once, and return the first refusal."""
        try:
            for request in self._requests:
                request.send(self._client)
        except RequestFailed as error:
            return error
        return None

    def round(self, number: int, clients: int, seconds: float) -> list[_Timings]:
        """Keep that many requests in flight. Both sides start a round on the same ones."""
        firsts = range(number * clients, (number + 1) * clients)
        waits = [in_background(partial(self._send_for, seconds, first)) for first in firsts]
        return [wait() for wait in waits]

    def _send_for(self, seconds: float, first: int) -> _Timings:
        first %= len(self._requests)
        timings = _Timings()
        started = time.monotonic()
        for request in cycle([*self._requests[first:], *self._requests[:first]]):
            sent = time.monotonic()
            try:
                request.send(self._client)
                timings.latencies.append(time.monotonic() - sent)
            except RequestFailed:
                timings.errors += 1
            timings.seconds = time.monotonic() - started
            # A server that sheds load is left alone for the rest of the round.
            if timings.seconds >= seconds or timings.errors:
                break
        return timings


def _compare(sides: dict[str, _Side], clients: int, rows: int, seconds: float) -> Json:
    """Return one level's entry in the report."""
    rounds: dict[str, list[list[_Timings]]] = {name: [] for name in sides}
    for number in range(ROUNDS):
        # The order turns about, so that a drift in the machines' speed favours neither side.
        for name in sorted(sides, reverse=number % 2 == 1):
            rounds[name].append(sides[name].round(number, clients, seconds))
    figures = {name: _figures(each, rows) for name, each in rounds.items()}
    return {"clients": clients, "batch_size": rows, **figures, **ratio_figures(**figures)}


def _figures(rounds: Sequence[Sequence[_Timings]], rows: int) -> Json:
    rates = [rows * sum(len(t.latencies) / t.seconds for t in each) for each in rounds]
    latencies = [latency for each in rounds for timings in each for latency in timings.latencies]
    return {
        "throughput": statistics.median(rates),
        "rounds": rates,
        "latency_ms": latency_figures(latencies),
        "requests": len(latencies),
        "errors": sum(timings.errors for each in rounds for timings in each),
    }


def ratio_figures(reference: Json, served: Json) -> Json:
    """Divide the deployment's throughput by the reference's, and name the side that is faster.

    A side is named only if it won every round. With errors on either side, nothing is said.
    """
    if reference["errors"] or served["errors"]:
        return {"ratio": None, "ratio_range": None, "faster": None}
    pairs = zip(served["rounds"], reference["rounds"], strict=True)
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    ratio = statistics.median(ratios)
    faster = None
    if max(ratio, 1 / ratio) > 1 + _LEAST_DIFFERENCE and not ratios[0] <= 1 <= ratios[-1]:
        faster = "served" if ratio > 1 else "reference"
    return {"ratio": ratio, "ratio_range": [ratios[0], ratios[-1]], "faster": faster}
