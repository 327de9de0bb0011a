"""Measure a deployment and a reference server in alternating rounds, under a gentle load."""

import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from tritonproof import progress
from tritonproof.benchmark import payloads
from tritonproof.benchmark.level import LoadTarget
from tritonproof.benchmark.loop import Load, LoadLoop
from tritonproof.benchmark.totals import Totals, latency_figures
from tritonproof.benchmark.worker import sender
from tritonproof.core.as_deployed import AsDeployed
from tritonproof.core.check_names import CheckName
from tritonproof.core.results import CheckResult, Json
from tritonproof.core.standard import GENTLE_LOAD
from tritonproof.errors import RequestFailed
from tritonproof.plan import Plan
from tritonproof.references.deployed import DeployedReference
from tritonproof.spec import Spec
from tritonproof.tensors import Arrays
from tritonproof.triton.model import TritonModel
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.tensors.session import TensorSession

# If both sides are alike, one still wins all six rounds in about 3 runs of 100.
ROUNDS = 6
# A smaller difference is not named, however steady it is.
_LEAST_DIFFERENCE = 0.05


def speed_checks(plan: Plan) -> list[Check]:
    """Return the comparison of speed, if the spec asks for one."""
    spec = plan.spec
    if not spec.compare_speed:
        return []
    reference = plan.judge.opaque
    if not isinstance(reference, DeployedReference):
        raise spec.mistake(
            "compare_speed",
            "--compare-speed needs a deployment on both sides. Give --reference URL, or measure "
            "this one alone with `bench`.",
        )
    return [SpeedCheck(spec, reference)]


@dataclass
class SpeedCheck(Check):
    """Reports both sides' speed. It has no limit to meet, so it never fails."""

    spec: Spec
    reference: DeployedReference
    name = CheckName.SPEED

    def run(self, context: CheckContext) -> CheckResult:
        spec = self.spec
        assert isinstance(context.session, TensorSession)
        client = context.session.client
        rows = client.codec.capacity.rows_for(1)
        drawn = payloads.from_examples(client.codec, context.examples, rows, spec.seed)
        ours = [client.binding.outgoing(each) for each in drawn]
        as_deployed = AsDeployed(self.reference, client.signature, spec.name_map)
        theirs = [as_deployed.own_inputs(each) for each in ours]
        # Each model has a client of its own, with its own headers and TLS settings.
        sides = {
            "reference": _Side(LoadTarget.of(self.reference.served_model()).model, theirs),
            "served": _Side(LoadTarget.of(client.connection).model, ours),
        }
        for name, side in sides.items():
            if error := side.warm_up():
                note = f"Speed was not compared, since the {name} model refuses a request: {error}."
                return CheckResult(self.name, "skipped", note, notes=(note,))
        levels = []
        for clients in sorted({1, spec.concurrency or GENTLE_LOAD.in_flight}):
            with progress.waiting(f"Comparing speed with {clients} in flight"):
                levels.append(_compare(sides, clients, rows, spec.benchmark.window))
        sent = sum(level[s]["requests"] + level[s]["errors"] for level in levels for s in sides)
        detail = f"both sides were measured in {ROUNDS} alternating rounds at each load"
        return CheckResult(self.name, "pass", detail, sent, sections={"speed": levels})


class _Side:
    """One of the two models, with its requests encoded beforehand."""

    def __init__(self, model: TritonModel, inputs: Sequence[Arrays]) -> None:
        self._client = model.client
        self._requests = [model.request(each) for each in inputs]
        self._send = sender([model.client], self._requests)

    def warm_up(self) -> RequestFailed | None:
        """Send each request once, and return the first refusal."""
        try:
            for request in self._requests:
                request.send(self._client)
        except RequestFailed as error:
            return error
        return None

    def round(self, number: int, clients: int, seconds: float) -> Totals:
        """Keep that many requests in flight. Both sides start a round on the same ones."""

        def send(client: int, payload: int) -> None:
            try:
                self._send(client, payload)
            except RequestFailed:
                # A server that sheds load is left alone for the rest of the round.
                loop.stop()
                raise

        loop = LoadLoop(send, Load(len(self._requests), clients, seed=number))
        totals = Totals()
        with closing(loop.ticks()) as ticks:
            for tick in ticks:
                totals.add(tick)
                if totals.seconds >= seconds and totals.answers:
                    loop.stop()
        return totals

    def figures(self, rounds: Sequence[Totals], rows: int) -> Json:
        """Return this side's entry in the report, for requests of that many rows."""
        rates = [rows * len(each.answers) / each.seconds for each in rounds]
        latencies = [latency for each in rounds for latency in each.latencies]
        is_local = self._client.endpoint.is_local
        bound = [each.client_figures(1, is_local)["client_bound"] for each in rounds]
        return {
            "throughput": statistics.median(rates),
            "rounds": rates,
            "latency_ms": latency_figures(latencies),
            "requests": len(latencies),
            "errors": sum(each.errors.total() for each in rounds),
            "client_bound": statistics.median_high(bound),
        }


def _compare(sides: dict[str, _Side], clients: int, rows: int, seconds: float) -> Json:
    """Return one level's entry in the report."""
    rounds: dict[str, list[Totals]] = {name: [] for name in sides}
    for number in range(ROUNDS):
        # The order turns about, so that a drift in the machines' speed favours neither side.
        for name in sorted(sides, reverse=number % 2 == 1):
            rounds[name].append(sides[name].round(number, clients, seconds))
    figures = {name: sides[name].figures(each, rows) for name, each in rounds.items()}
    ratios = ratio_figures(figures["reference"], figures["served"])
    return {"clients": clients, "batch_size": rows, **figures, **ratios}


def ratio_figures(reference: Json, served: Json) -> Json:
    """Divide the deployment's throughput by the reference's, and name the side that is faster.

    A side is named only if it won every round, and the client did not hold the other back. With
    errors on either side, nothing is said.
    """
    if reference["errors"] or served["errors"]:
        return {"ratio": None, "ratio_range": None, "faster": None}
    pairs = zip(served["rounds"], reference["rounds"], strict=True)
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    ratio = statistics.median(ratios)
    faster = None
    is_clear = max(ratio, 1 / ratio) > 1 + _LEAST_DIFFERENCE and not ratios[0] <= 1 <= ratios[-1]
    slower = reference if ratio > 1 else served
    if is_clear and not slower.get("client_bound"):
        faster = "served" if ratio > 1 else "reference"
    return {"ratio": ratio, "ratio_range": [ratios[0], ratios[-1]], "faster": faster}
