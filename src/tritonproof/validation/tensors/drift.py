"""Measure how far a row's answer moves with its batch, where rows are not independent."""

from itertools import pairwise

import numpy as np

from tritonproof.tensors import joined, row_count
from tritonproof.validation.tensors.comparator import TensorComparator
from tritonproof.validation.tensors.outputs import compare_outputs
from tritonproof.validation.tensors.probes import ProbePlan

_REQUESTS = 12
_CLEAR = 4


def batch_drift(comparator: TensorComparator, plan: ProbePlan) -> dict[str, float]:
    """Return each float output's largest change when requests are merged, as a server would.

    An output is left out if it moves as far as one row's answer is from the next, since a wrong
    answer cannot be told from a right one then.
    """
    most = comparator.codec.capacity.max_rows
    rounds = plan.concurrency.rounds[:1]
    requests = [each for round in rounds for each in round.requests[1:] if comparator.accepts(each)]
    shapes = [[array.shape[1:] for array in each.values()] for each in requests]
    alike = [each for each, shape in zip(requests, shapes, strict=True) if shape == shapes[0]]
    drift: dict[str, float] = {}
    apart: dict[str, list[float]] = {}
    for one, other in pairwise(alike[:_REQUESTS]):
        rows = list(range(row_count(one)))
        merged = joined([one, other])
        if row_count(merged) > most or not comparator.accepts(merged):
            continue
        alone = comparator.expect(one)
        together = comparator.expect(merged)
        moved = compare_outputs(alone, together.rows(rows).outputs).gaps
        first, last = (together.rows([row]) for row in (0, row_count(merged) - 1))
        between = compare_outputs(first, last.outputs).gaps
        for name in (name for name in moved if alone.outputs[name].dtype.kind == "f"):
            least = comparator.tolerances.allowed(name)
            drift[name] = max(drift.get(name, least), float(moved[name].max(initial=0)))
            apart.setdefault(name, []).append(float(between[name].max(initial=0)))
    return {name: size for name, size in drift.items() if _CLEAR * size < np.median(apart[name])}
