"""Measure whether a picture or a sound is slow to compute, so that probes can be sized by that."""

import time
from contextlib import suppress

import numpy as np

from tritonproof.core.runner import Runner
from tritonproof.errors import RequestFailed
from tritonproof.tasks.codec import Codec
from tritonproof.tensors import Arrays, request_bytes
from tritonproof.validation.run import Run
from tritonproof.validation.tensors.probes import typical_row

# The full plan has some 300 rows, which then take both sides half a minute.
COSTLY_SECONDS = 0.05
# A smaller row is no picture or sound, and what it takes is the time of any request.
_LEAST_BYTES = 2048
# The first try also loads the model, and a busy machine may slow another.
_TRIES = 3


def has_costly_rows(run: Run, codec: Codec, uncached: Runner) -> bool:
    """Time the reference on one row. Probes of text are kept cheap by being short instead."""
    row = typical_row(codec)
    is_text = codec.traits(row).unit == "tokens"
    if run.standard.exhaustive or is_text or request_bytes(row) < _LEAST_BYTES:
        return False

    def measure(inputs: Arrays) -> Arrays:
        is_costly = all(_seconds(uncached, inputs) > COSTLY_SECONDS for _ in range(_TRIES))
        return {"is_costly": np.array(is_costly)}

    # Remembered, so that a seed goes on giving the same probes.
    with suppress(RequestFailed):
        found = run.reference.remembering(measure, ["row cost", COSTLY_SECONDS]).run(row)
        return bool(found["is_costly"])
    return False


def _seconds(runner: Runner, inputs: Arrays) -> float:
    started = time.monotonic()
    runner.run(inputs)
    return time.monotonic() - started
