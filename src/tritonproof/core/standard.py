"""The standard that a model is held to. `spec/resolution.py` makes it, once for each run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tritonproof.core.precisions import PRECISIONS, Precision
from tritonproof.errors import InputError

Stream = Literal[
    "probes",
    "aimed",
    "steering",
    "boundaries",
    "order",
    "calibration",
    "edits",
    "spare",
    "exploring",
]
# What is added to the seed, and what follows it. A change here changes every seed's probes.
_STREAMS: Mapping[Stream, tuple[int, int]] = {
    "probes": (0, 0),
    "aimed": (0, 1),
    "steering": (0, 2),
    "boundaries": (0, 3),
    "order": (0, 4),
    "edits": (0, 5),
    "spare": (0, 6),
    "exploring": (0, 7),
    "calibration": (1, 0),
}


@dataclass(frozen=True)
class ProbeLimits:
    """How hard the probes may press the server."""

    in_flight: int
    # The most tokens in one request.
    tokens: int


FULL_LOAD = ProbeLimits(in_flight=32, tokens=16_384)
# For a server that may be production.
GENTLE_LOAD = ProbeLimits(in_flight=4, tokens=2048)


@dataclass(frozen=True)
class Standard:
    """The precision, tolerances, margin, limits and seeds of a run."""

    # The precision that the user or the manifest names, if either does.
    declared_precision: str | None
    # The user's own tolerances, by output. They replace the measured ones.
    tolerances: Mapping[str, float]
    # The share of the reference's quality that a lossy model must keep.
    margin: float
    # The inputs that the model is declared not to take, as the report shows them.
    limits: Mapping[str, Any]
    # The inputs, outputs, fields and settings that need not be compared.
    ignored: frozenset[str]
    ruled_out_padding: tuple[str, ...]
    load: ProbeLimits
    seed: int
    stop_early: bool
    # Whether to send everything, however much a row costs and whatever has failed.
    exhaustive: bool
    # The seconds to spend on further probes, if the user has asked for that.
    explore: float | None
    accept_inconclusive: bool
    # Makes the error for a setting that turns out wrong, from its key and the problem.
    mistake: Callable[[str, str], InputError]

    def precision(self, implied: str = "fp32") -> Precision:
        """Return the declared precision, or else the one that the model's own types imply."""
        return PRECISIONS[self.declared_precision or implied]

    def random(self, stream: Stream) -> np.random.Generator:
        """Return a new generator for one purpose, whose draws leave the others' as they are."""
        offset, number = _STREAMS[stream]
        return np.random.default_rng([self.seed + offset, number])
