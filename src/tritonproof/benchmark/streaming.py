"""Puts load on a generating model, and times its first token, later tokens and whole answers."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tritonproof.benchmark import server_times
from tritonproof.benchmark.level import Level, Measurement
from tritonproof.benchmark.threaded import hold
from tritonproof.benchmark.totals import Totals, latency_figures
from tritonproof.core.generation import Generation, Generator, Prompt
from tritonproof.core.results import Json
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed
from tritonproof.spec import Spec


class StreamingLoad:
    """Streams prompts from threads."""

    def __init__(
        self,
        generator: Generator,
        payloads: Sequence[Sequence[Prompt]],
        settings: Settings,
        spec: Spec,
    ) -> None:
        self._generator = generator
        self._payloads = [list(map(generator.features.sendable, each)) for each in payloads]
        self._settings = replace(settings, stream=True)
        self._spec = spec

    def measure(self, level: Level) -> Measurement:
        """Warm up with one request, and then hold that level of load until it is steady."""
        model = getattr(self._generator, "model", None)
        with suppress(RequestFailed):
            self._send(client=0, payload=0)
        before = server_times.read_counters(model) if model else Counter()
        run = hold(level, self._send, len(self._payloads), self._spec)
        after = server_times.read_counters(model) if model else Counter()
        totals = run.totals
        is_local = model is not None and model.client.endpoint.is_local
        result = {
            **run.figures(),
            **self._token_figures(totals),
            "errors": totals.errors.total(),
            **totals.client_figures(processes=1, server_is_local=is_local),
            **server_times.averages(before, after),
        }
        distinct = {
            (each.payload, *map(str, each.response)): (each.payload, each.response)
            for each in totals.answers
        }
        return Measurement(result, totals.errors, list(distinct.values()), len(totals.answers))

    def _send(self, client: int, payload: int) -> list[Generation]:
        return self._generator.generate(self._payloads[payload], self._settings)

    def _token_figures(self, totals: Totals) -> Json:
        rows = [(answer, row) for answer in totals.answers for row in answer.response]
        first_tokens = []
        if "stream" not in self._generator.features.lacks:
            first_tokens = [a.sent - a.due + row.arrivals[0] for a, row in rows if row.arrivals]
        gaps = [float(gap) for _, row in rows for gap in np.diff(row.arrivals)]
        tokens = sum(row.token_count or len(row.arrivals) for _, row in rows)
        return {
            "throughput": len(rows) / totals.seconds,
            "first_token_ms": latency_figures(first_tokens),
            "between_tokens_ms": latency_figures(gaps),
            "tokens_per_second": tokens / totals.seconds,
        }
