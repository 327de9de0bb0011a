"""Estimate the rounding of a reference that has only one precision."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tritonproof.core.precisions import Precision
from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.errors import RequestFailed
from tritonproof.tasks.detection.boxes import POSITION, SCORE
from tritonproof.tensors import (
    ALTERNATIVES_SUFFIX,
    Array,
    Arrays,
    is_text,
    joined,
    row_count,
    take_rows,
)
from tritonproof.validation.tensors.outputs import Expectation, compare_outputs
from tritonproof.validation.tensors.rounding import Meter, measured_outputs
from tritonproof.validation.tolerances import Rounding

# What a network of ordinary depth loses at each precision, as a share of a value's magnitude.
_USUAL_ROUNDING = {"fp32": 1e-6, "tf32": 5e-4, "fp16": 1.5e-3, "bf16": 1.2e-2}
# A small output is a sum of terms that are as large as its neighbours, up to about this.
_USUAL_TERMS = 16
_ROWS_ALONE = 4
# A detector is deeper than most networks, and whole levels of pixels cannot be nudged to show it.
_DETECTOR_DEPTH = 8


@dataclass(frozen=True)
class SpreadMeter(Meter):
    """Takes the reference's spread for its rounding: on a repeat, alone, and on nudged inputs."""

    runner: Runner
    # The same reference, asked a second time.
    again: Runner

    def measure(self, inputs: Arrays, draws: int) -> dict[str, Rounding]:
        outputs = measured_outputs(self.runner.run(inputs))
        own = Expectation(outputs, self.codec.significant(inputs))
        others = [self.again.run(inputs)]
        with suppress(RequestFailed, ValueError):
            if POSITION not in outputs:
                others.append(self._with_rows_alone(inputs, outputs))
            others += map(self.runner.run, nudged(inputs, self.precision, draws))
        gaps = [compare_outputs(own, each).gaps for each in others]
        return {
            name: self._rounding(name, [each[name] for each in gaps if name in each], own)
            for name, array in outputs.items()
            if not (is_text(array) or name.endswith(ALTERNATIVES_SUFFIX))
        }

    def _with_rows_alone(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        rows = list(range(row_count(inputs)))
        fill = self.codec.capacity.fill
        alone = (self.runner.run(fill(take_rows(inputs, [row]))) for row in rows[:_ROWS_ALONE])
        firsts = [take_rows({name: each[name] for name in outputs}, [0]) for each in alone]
        return joined([*firsts, take_rows(outputs, rows[_ROWS_ALONE:])])

    def _rounding(self, name: str, gaps: list[Array], own: Expectation) -> Rounding:
        array = own.outputs[name]
        if array.dtype.kind != "f":
            return Rounding()
        counts = np.zeros(array.shape, bool)
        counts[own.significant] = True
        counts &= np.isfinite(array)
        sizes = np.abs(array[counts].astype(float))
        scale = sizes.max(initial=0)
        terms = np.where(_among_shares(array)[counts], min(scale, 1), min(scale, _USUAL_TERMS))
        if name in (POSITION, SCORE):
            # A corner near 0 is a centre less half a size, and is as rough as those.
            terms = np.full(sizes.shape, scale * (_DETECTOR_DEPTH if self.precision.is_full else 1))
        errors = _USUAL_ROUNDING[self.precision.rough] * np.maximum(sizes, terms)
        for spread in (each[counts] for each in gaps):
            # A jump, as between the leaves of a tree, is no rounding.
            is_rounding = spread <= self.precision.ceiling * scale / self.precision.multiple
            errors = np.maximum(errors, np.where(is_rounding, spread, 0))
        return Rounding.of(sizes, errors)


def _among_shares(array: Array) -> Array:
    """Mark the columns that stay within 0 and 1, as a score beside pixel coordinates does."""
    is_share = (array >= 0) & (array <= 1)
    marks = np.zeros(array.shape, bool)
    for axis in range(1, array.ndim):
        others = tuple(each for each in range(array.ndim) if each != axis)
        marks |= is_share.all(axis=others, keepdims=True)
    return marks


def nudged(inputs: Arrays, precision: Precision, draws: int) -> list[Arrays]:
    """Return copies whose floats have moved as far as rounding would, in pairs of directions."""
    # A round number may be a category or a count, and loses nothing at any precision.
    with np.errstate(over="ignore", invalid="ignore"):
        movable = {
            name: (array % 1 > 0) & (array.astype(np.float16).astype(float) != array)
            for name, array in inputs.items()
            if array.dtype.kind == "f"
        }
    if not any(each.any() for each in movable.values()):
        return []
    random = np.random.default_rng(0)
    step = _USUAL_ROUNDING[precision.rough] / 2
    copies = []
    for _ in range(draws):
        moves = {n: step * each * random.choice([-1, 1], each.shape) for n, each in movable.items()}
        for sign in (1, -1):
            moved = {n: inputs[n] * (1 + sign * each) for n, each in moves.items()}
            copies.append(inputs | {n: a.astype(inputs[n].dtype) for n, a in moved.items()})
    return copies


def nudged_opinion(runner: Runner, precision: Precision) -> Runner:
    """Return a runner that gives, for each value, the farthest that nudged inputs lead to."""

    def run(inputs: Arrays) -> Arrays:
        own = runner.run(inputs)
        farthest = dict(own)
        for other in map(runner.run, nudged(inputs, precision, draws=2)):
            for name in (n for n, a in own.items() if n in other and other[n].shape == a.shape):
                new, old = (_distance(side[name], own[name]) for side in (other, farthest))
                farthest[name] = np.where(new > old, other[name], farthest[name])
        return farthest

    return FunctionRunner(run)


def _distance(one: Array, other: Array) -> Array:
    return np.abs(one - other) if one.dtype.kind == "f" else one != other
