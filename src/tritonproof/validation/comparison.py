"""Judge one response against what was expected of it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tritonproof.reports.wording import brief
from tritonproof.tensors import ALTERNATIVES_SUFFIX, Array, Arrays, alternatives_of, is_text

# How much nearer another row must be before a lossy row counts as that row's answer.
_NEARER = 0.8
# In a shorter row, noise alone can bring another row's answer nearer.
_TELLING_VALUES = 16


@dataclass(frozen=True)
class Expectation:
    outputs: Arrays
    # True at [row, position] for real tokens; or at each [row], where outputs have no positions.
    significant: Array
    # The server chose the padding, so its rows may be longer.
    server_pads: bool = False


@dataclass(frozen=True)
class Comparison:
    # For each numeric output, the largest absolute difference in each row.
    row_errors: Mapping[str, Array] = field(default_factory=dict)
    # What is wrong beyond any tolerance.
    problem: str | None = None
    # The served outputs, in the expected shapes. Empty if they could not be.
    served: Arrays = field(default_factory=dict)

    @property
    def errors(self) -> dict[str, float]:
        return {name: float(rows.max()) for name, rows in self.row_errors.items()}

    def ratio(self, allowed: Mapping[str, float]) -> float:
        """The worst error as a share of its tolerance. Above 1 is a failure."""
        if self.problem:
            return math.inf
        return max((share(e, allowed[name]) for name, e in self.errors.items()), default=0.0)

    def worst_output(self, allowed: Mapping[str, float]) -> str:
        errors = self.errors
        return max(errors, key=lambda name: share(errors[name], allowed[name]))

    def describe(self, allowed: Mapping[str, float]) -> str:
        if self.problem:
            return self.problem
        name = self.worst_output(allowed)
        return f"{name} differs by {brief(self.errors[name])} (allowed {brief(allowed[name])})"


def share(error: float, allowed: float) -> float:
    if math.isnan(error):
        return math.inf
    return error / allowed if allowed else (math.inf if error else 0.0)


def compare(expected: Expectation, served: Arrays, exact_text: bool = True) -> Comparison:
    usable, row_errors, problems = {}, {}, []
    for name, want in expected.outputs.items():
        if name.endswith(ALTERNATIVES_SUFFIX):
            continue
        if name not in served:
            return Comparison(problem=f"{name} is missing from the response")
        got = _aligned(served[name], want, expected.server_pads)
        if is_text(want) != is_text(got) or (want.dtype.kind == "f") != (got.dtype.kind == "f"):
            return Comparison(problem=f"{name} has the type {got.dtype}, not {want.dtype}")
        if got.shape != want.shape:
            return Comparison(problem=f"{name} has shape {list(got.shape)}, not {list(want.shape)}")
        usable[name] = got
        if is_text(want):
            problems.append(_text_problem(name, got, expected.outputs) if exact_text else None)
        else:
            problems.append(_finiteness_problem(name, got, want, expected.significant))
            row_errors[name] = _distances(got, want, expected.significant).max(axis=1, initial=0)
    return Comparison(row_errors, next(filter(None, problems), None), usable)


def stray_row(served: Arrays, own: Expectation, everyone: Sequence[Expectation]) -> str | None:
    """For outputs that rightly move with their batch: each row must be nearest to its own."""
    names = [name for name, array in served.items() if not is_text(array)]
    for row, real in enumerate(own.significant if names else ()):
        values = _row_values(served, names, real)[row]
        if len(values) < _TELLING_VALUES * len(names):
            continue
        wide_enough = (o for o in everyone if o.significant[0].size >= real.size)
        tables = [_row_values(other.outputs, names, real) for other in (own, *wide_enough)]
        distances = [
            np.linalg.norm(t - values, axis=1) for t in tables if t.shape[1] == len(values)
        ]
        if np.nanmin(np.concatenate(distances)) < _NEARER * distances[0][row]:
            return "a row is nearer to the answer for another row than to its own"
    return None


def _row_values(outputs: Arrays, names: list[str], real: Array) -> Array:
    """[row, value], at the positions that `real` marks."""
    parts = (outputs[n][:, np.flatnonzero(real)] if real.ndim else outputs[n] for n in names)
    return np.concatenate([part.reshape(len(part), -1) for part in parts], 1, dtype=np.float64)


def _aligned(got: Array, want: Array, server_pads: bool) -> Array:
    # Triton gives one value for each row as [rows, 1].
    if is_text(want) or (want.ndim == 1 and got.shape[1:] == (1,)):
        return got.reshape(-1)
    return got[:, : want.shape[1]] if server_pads and got.ndim == want.ndim > 1 else got


def _distances(got: Array, want: Array, significant: Array) -> Array:
    with np.errstate(invalid="ignore"):
        gaps = np.abs(got.astype(np.float64) - want)
    gaps[got == want] = 0
    gaps[~significant] = 0
    return gaps.reshape(len(gaps), -1)


def _finiteness_problem(name: str, got: Array, want: Array, significant: Array) -> str | None:
    # A NaN under the padding still wins a caller's argmax. An infinity there may be a mask.
    excused = np.isnan(want)
    excused[significant] = False
    if (np.isnan(got) & ~excused).any():
        return f"{name} holds NaN"
    if (np.isinf(got) & (got != want))[significant].any():
        return f"{name} holds an infinity"
    return None


def _text_problem(name: str, got: Array, expected: Arrays) -> str | None:
    ties = expected.get(alternatives_of(name))
    for row, (text, want) in enumerate(zip(got.tolist(), expected[name].tolist(), strict=True)):
        right = [want] if ties is None else json.loads(ties[row])
        if text.split() not in [answer.split() for answer in right]:
            return f"{name} is {text!r:.60}, not {want!r:.60}"
    return None
