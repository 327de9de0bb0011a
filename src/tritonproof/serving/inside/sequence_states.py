"""Keep the implicit state of each sequence, which a Python backend cannot hand back to Triton.

Triton still adds each state's initial value to every request. From the second request of a
sequence on, that value is replaced with the one kept here. All the requests of a sequence go to
one instance of the model, so each instance keeps its own.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tritonproof.serving.inside.batching import Feed
from tritonproof.triton.config_fields import Fields, controls_of, state_pairs

# The bits of a request's flags.
_START = 1
_END = 2


class SequenceStates:
    """The states of the sequences that are open on one instance of a model."""

    def __init__(self, config: Fields) -> None:
        batcher = config.get("sequence_batching", {})
        self._pairs = state_pairs(config)
        self._controls = {control.name for control in controls_of(config)}
        candidates = batcher.get("oldest", {}).get("max_candidate_sequences", 0)
        self._slots = max(candidates, config["max_batch_size"], 1)
        self._idle_seconds = int(batcher.get("max_sequence_idle_microseconds", 0)) / 1e6
        # By sequence id, least recently used first: when it was used, and its state.
        self._open: dict[int | str, tuple[float, Feed]] = {}

    def restore(self, requests: Sequence[Any], feeds: Sequence[Feed]) -> None:
        """Put each sequence's state into its request's feed."""
        real = [feed for request, feed in zip(requests, feeds, strict=True) if _is_real(request)]
        for request, feed in zip(requests, feeds, strict=True):
            if not request.flags() & _START and request.correlation_id() in self._open:
                feed.update(self._open[request.correlation_id()][1])
        # The direct scheduler fills an idle slot with a request whose memory it never sets.
        for request, feed in zip(requests, feeds, strict=True):
            if real and not _is_real(request):
                feed.update({n: _blank(real[0][n]) for n in real[0] if n not in self._controls})

    def update(self, request: Any, feed: Feed, answer: Feed | Exception) -> None:
        """Keep the state that a request left. After an error it is the state that came in."""
        sequence = request.correlation_id()
        self._open.pop(sequence, None)
        # Warm-up and filler requests belong to no sequence.
        if not self._pairs or not sequence or request.flags() & _END:
            return
        state = {
            name: np.copy(feed[name] if isinstance(answer, Exception) else answer[output])
            for name, output in self._pairs.items()
        }
        self._open[sequence] = (time.monotonic(), state)
        self._forget_abandoned()

    def _forget_abandoned(self) -> None:
        """Triton tells no backend when a sequence times out, but it never has more than slots."""
        while len(self._open) > self._slots:
            sequence, (used, _) = next(iter(self._open.items()))
            if time.monotonic() - used <= self._idle_seconds:
                return
            del self._open[sequence]


def _is_real(request: Any) -> bool:
    return bool(request.correlation_id())


def _blank(array: Any) -> Any:
    return np.full_like(array, b"" if array.dtype == object else 0)
