"""The load loop alone, on functions that stand for a model."""

import threading
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from tritonproof.benchmark.level import Level
from tritonproof.benchmark.loop import Load, LoadLoop
from tritonproof.benchmark.streaming import StreamingLoad
from tritonproof.benchmark.totals import Totals
from tritonproof.core.generation import EngineFeatures, Generation
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed, ServerError
from tritonproof.spec import Spec


def run(send, load, until):
    loop = LoadLoop(send, load)
    totals = Totals()
    for tick in loop.ticks():
        totals.add(tick)
        if until(totals):
            loop.stop()
    return totals


def test_closed_loop_cycles_evenly_and_counts_every_request_that_it_sent():
    sent = []
    all_in_flight = threading.Barrier(3)

    def send(client, payload):
        if client not in dict(sent):
            all_in_flight.wait(30)
        sent.append((client, payload))
        time.sleep(0.002)
        if payload == 0:
            raise RequestFailed("no")

    totals = run(send, Load(payloads=4, in_flight=3, seed=0), lambda t: len(t.answers) > 30)
    counts = Counter(payload for _, payload in sent)
    assert max(counts.values()) - min(counts.values()) <= 1
    assert (totals.errors, len(totals.answers)) == ({"no": counts[0]}, len(sent) - counts[0])


def test_open_loop_counts_the_wait_of_requests_that_it_could_not_send():
    load = Load(payloads=1, in_flight=1, seed=0, rate=1000)
    totals = run(lambda *_: time.sleep(0.05), load, lambda t: len(t.answers) >= 4)
    assert totals.answers[3].latency > 0.15
    assert len(totals.abandoned) > 100


def test_lost_server_ends_the_loop():
    def send(client, payload):
        raise ServerError("gone")

    with pytest.raises(ServerError, match="gone"):
        run(send, Load(payloads=1, in_flight=2, seed=0), lambda _: False)


@pytest.mark.parametrize(("rate", "saturated"), [(20, False), (5000, True)])
def test_open_loop_of_generation_stops_when_the_engine_falls_behind(rate, saturated):
    one_at_a_time = threading.Lock()

    def generate(prompts, settings):
        with one_at_a_time:
            time.sleep(0.005)
        return [Generation("ab", arrivals=(0.001, 0.004))]

    engine = SimpleNamespace(generate=generate, features=EngineFeatures())
    spec = Spec(benchmark={"window": 0.3, "max_windows": 3})
    load = StreamingLoad(engine, [("a",)], Settings(), spec)
    row = load.measure(Level(1, "poisson", rate=rate)).result
    assert (row["saturated"], row["throughput"] <= 1 / 0.005) == (saturated, True)
    assert row["between_tokens_ms"]["p50"] == pytest.approx(3)
