"""Puts load on a model from threads, which suffice where an answer is far slower made than read."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from tritonproof.benchmark.level import Level, Measurement, SteadyRun
from tritonproof.benchmark.loop import Load, LoadLoop, Send
from tritonproof.benchmark.windows import Windows
from tritonproof.errors import RequestFailed
from tritonproof.spec import Spec
from tritonproof.tensors import Arrays, storable

# A request may take seconds, so a window cannot wait for many.
_MIN_REQUESTS = 4
# An open loop this far behind will not catch up.
_MAX_IN_FLIGHT = 64
_MOST_SAMPLES = 1000


def hold(level: Level, send: Send, payloads: int, spec: Spec) -> SteadyRun:
    """Hold that level of load until it is steady."""
    settings = spec.benchmark
    clients = level.clients or 1
    windows = Windows(settings.window, payloads, clients, least=max(_MIN_REQUESTS, clients))
    rate = level.rate / level.batch_size if level.rate else None
    loop = LoadLoop(send, Load(payloads, level.clients or _MAX_IN_FLIGHT, spec.seed, rate))
    run = SteadyRun(level, settings, windows)
    with closing(loop.ticks()) as ticks:
        run.follow(ticks, loop.stop, is_hopeless=lambda tick: tick.in_flight >= _MAX_IN_FLIGHT)
    return run


class ThreadedLoad:
    """Sends tensors through a connection whose requests cannot be encoded beforehand."""

    def __init__(
        self, run: Callable[[Arrays], Arrays], payloads: Sequence[Arrays], spec: Spec
    ) -> None:
        self._run = run
        self._payloads = payloads
        self._spec = spec

    def measure(self, level: Level) -> Measurement:
        """Warm up with one request, and then measure that level."""
        with suppress(RequestFailed):
            self._run(self._payloads[0])
        samples: dict[int, tuple[int, Arrays]] = {}

        def send(_client: int, payload: int) -> bool:
            """Keep the response while there is room, and say whether it or its like is kept."""
            response = self._run(self._payloads[payload])
            key = hash((payload, *(storable(array).tobytes() for array in response.values())))
            if len(samples) < _MOST_SAMPLES:
                samples[key] = (payload, response)
            return key in samples

        run = hold(level, send, len(self._payloads), self._spec)
        totals = run.totals
        result = {
            **run.figures(),
            "throughput": len(totals.answers) * level.batch_size / totals.seconds,
            "errors": totals.errors.total(),
            **totals.client_figures(processes=1, server_is_local=False),
        }
        covered = sum(each.response for each in totals.answers)
        return Measurement(result, totals.errors, list(samples.values()), covered)
