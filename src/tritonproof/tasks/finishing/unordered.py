"""Outputs that list a set, such as a detector's queries, where a change of order is no fault."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.tasks.codec import CodecWrapper
from tritonproof.tensors import Arrays, alternatives_of

# This stands where an output's other right values are listed, so it is kept in a saved case too.
_ANY_ORDER = "any order"


@dataclass
class UnorderedCodec(CodecWrapper):
    """Marks those of the reference's outputs whose second axis may come in any order."""

    names: Sequence[str]

    def adapt(self, runner: Runner) -> Runner:
        inner = self.inner.adapt(runner)

        def run(inputs: Arrays) -> Arrays:
            outputs = inner.run(inputs)
            given = [name for name in self.names if name in outputs]
            marks = {alternatives_of(n): np.full(len(outputs[n]), _ANY_ORDER) for n in given}
            return outputs | marks

        return FunctionRunner(run)


def unordered_in(expected: Arrays) -> list[str]:
    """Return the names of the expected outputs that are marked as sets."""
    marks = ((name, expected.get(alternatives_of(name))) for name in expected)
    return [n for n, mark in marks if mark is not None and mark.flat[:1].tolist() == [_ANY_ORDER]]


def in_expected_order(served: Arrays, expected: Arrays) -> Arrays:
    """Pair each served member of a set with an expected one. All marked outputs move together."""
    names = unordered_in(expected)
    if not names or any(n not in served or served[n].shape != expected[n].shape for n in names):
        return served
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    def members(side: Arrays, row: int) -> Any:
        # Each output counts by its own size, so that logits do not outweigh boxes.
        parts = (side[n][row] / (np.ptp(expected[n][row]) or 1) for n in names)
        return np.nan_to_num(
            np.hstack([part.reshape(len(part), -1) for part in parts]), posinf=0, neginf=0
        )

    rows = range(len(expected[names[0]]))
    distances = (cdist(members(expected, row), members(served, row)) for row in rows)
    orders = np.array([linear_sum_assignment(each)[1] for each in distances])
    return served | {name: served[name][np.array(rows)[:, None], orders] for name in names}
