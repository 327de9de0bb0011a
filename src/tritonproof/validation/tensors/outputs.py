"""Measure how far the tensors of one response are from those that were expected."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tritonproof.reports.wording import brief
from tritonproof.tasks.finishing.items import answer_in, items_problem
from tritonproof.tasks.finishing.unordered import in_expected_order
from tritonproof.tensors import (
    ALTERNATIVES_SUFFIX,
    Array,
    Arrays,
    alternatives_of,
    bytes_of,
    is_text,
    take_rows,
)
from tritonproof.validation.comparison import Difference
from tritonproof.validation.tolerances import Tolerances

# The part that a difference names when it is about a response as a whole.
RESPONSE = "response"
# How much nearer another row must be before a lossy row counts as that row's answer.
_NEARER = 0.8
# In a shorter row, noise alone can bring another row's answer nearer.
_TELLING_VALUES = 16


@dataclass(frozen=True)
class Expectation:
    """The outputs that a request should give, and which of their positions count."""

    outputs: Arrays
    # True at [row, position] for real tokens; or at each [row], where outputs have no positions.
    significant: Array
    # The server chose the padding, so its rows may be longer.
    server_pads: bool = False

    def renamed(self, names: Mapping[str, str]) -> "Expectation":
        """Return the same outputs under other names."""
        return replace(self, outputs={names[name]: array for name, array in self.outputs.items()})

    def rows(self, rows: list[int]) -> "Expectation":
        """Return what is expected of those rows alone."""
        return Expectation(take_rows(self.outputs, rows), self.significant[rows], self.server_pads)


@dataclass(frozen=True)
class OutputErrors:
    """The errors of one response, before any tolerance is applied."""

    # For each numeric output, the absolute error of every value. It is 0 under the padding.
    gaps: Arrays = field(default_factory=dict)
    expected: Arrays = field(default_factory=dict)
    # What is wrong beyond any tolerance.
    problem: str | None = None
    # The served outputs, in the expected shapes. Empty if they could not be.
    served: Arrays = field(default_factory=dict)

    def shares(self, tolerances: Tolerances) -> Arrays:
        """Return each value's error as a share of its own tolerance."""
        shares = {}
        for name, gaps in self.gaps.items():
            with np.errstate(divide="ignore", invalid="ignore"):
                share = gaps / tolerances.curves[name].at(self.expected[name])
            shares[name] = np.where(gaps == 0, 0, np.nan_to_num(share, nan=np.inf, posinf=np.inf))
        return shares

    def row_shares(self, tolerances: Tolerances) -> list[Array]:
        """Return, for each numeric output, the largest share in each row."""
        shares = self.shares(tolerances).values()
        return [each.reshape(len(each), -1).max(axis=1, initial=0) for each in shares]

    def differences(self, tolerances: Tolerances) -> tuple[Difference, ...]:
        """Apply the tolerances, and return each output's worst value, with the worst first."""
        found = [Difference.fault(RESPONSE, self.problem)] if self.problem else []
        for name, shares in self.shares(tolerances).items():
            if shares.size:
                # Where no error is allowed, all shares are infinite, and the largest error leads.
                at = int(np.where(shares == shares.max(), self.gaps[name], -1).argmax())
                error = float(self.gaps[name].flat[at])
                value = self.expected[name].flat[at]
                allowed = float(tolerances.curves[name].at(value))
                message = f"{name} differs by {brief(error)} (allowed {brief(allowed)})"
                found.append(Difference(name, message, error, allowed, magnitude=abs(float(value))))
        return tuple(sorted(found, key=lambda each: -each.ratio))

    def worst(self, tolerances: Tolerances) -> Difference:
        """Return the difference that uses the most of its tolerance."""
        return next(iter(self.differences(tolerances)), Difference(RESPONSE))

    def ratio(self, tolerances: Tolerances) -> float:
        """Return the worst error as a share of its tolerance. Above 1 is a failure."""
        return self.worst(tolerances).ratio


def compare_outputs(expected: Expectation, served: Arrays, exact_text: bool = True) -> OutputErrors:
    """Check each output's presence, type, shape and finiteness, and measure its errors."""
    usable = {}
    gaps = {}
    problems = []
    served = in_expected_order(served, expected.outputs)
    for name, want in expected.outputs.items():
        if name.endswith(ALTERNATIVES_SUFFIX):
            continue
        if name not in served:
            return OutputErrors(problem=f"{name} is missing from the response")
        got = _aligned(served[name], want, expected.server_pads)
        if is_text(want) != is_text(got) or (want.dtype.kind == "f") != (got.dtype.kind == "f"):
            return OutputErrors(problem=f"{name} has the type {got.dtype}, not {want.dtype}")
        if got.shape != want.shape:
            return OutputErrors(
                problem=f"{name} has shape {list(got.shape)}, not {list(want.shape)}"
            )
        usable[name] = got
        if is_text(want):
            problems.append(_text_problem(name, got, expected) if exact_text else None)
        else:
            problems.append(_finiteness_problem(name, got, want, expected.significant))
            gaps[name] = _distances(got, want, expected.significant)
            ties = expected.outputs.get(alternatives_of(name))
            if ties is not None and want.dtype.kind != "f":
                gaps[name][_among(got, ties, gaps[name] > 0)] = 0
    return OutputErrors(gaps, expected.outputs, next(filter(None, problems), None), usable)


def stray_row(served: Arrays, own: Expectation, everyone: Sequence[Expectation]) -> str | None:
    """Describe a row that is nearer to another row's answer than to its own, if there is one.

    This is the test for outputs that rightly move with their batch.
    """
    names = [name for name, array in served.items() if array.dtype.kind == "f"]
    if not names:
        return None
    for row, real in enumerate(own.significant):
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
    if want.ndim == 1 and (is_text(want) or got.shape[1:] == (1,)):
        return got.reshape(-1)
    return got[:, : want.shape[1]] if server_pads and got.ndim == want.ndim > 1 else got


def _distances(got: Array, want: Array, significant: Array) -> Array:
    with np.errstate(invalid="ignore"):
        gaps = np.abs(got.astype(np.float64) - want)
    gaps[got == want] = 0
    if want.dtype.kind != "f":
        # Large integers that differ may be one float.
        gaps = np.maximum(gaps, got != want)
    gaps[~significant] = 0
    return gaps


def _finiteness_problem(name: str, got: Array, want: Array, significant: Array) -> str | None:
    # A NaN under the padding still wins a caller's argmax. An infinity there may be a mask.
    excused = np.isnan(want)
    excused[significant] = False
    if (np.isnan(got) & ~excused).any():
        return f"{name} holds NaN"
    if (np.isinf(got) & (got != want))[significant].any():
        return f"{name} holds an infinity"
    return None


def _among(got: Array, ties: Array, doubtful: Array) -> Array:
    """Mark the doubtful integers that are listed as near-ties."""
    right = np.zeros_like(doubtful)
    for place in map(tuple, np.argwhere(doubtful)):
        listed = json.loads(ties[place])
        right[place] = listed is None or got[place] in listed
    return right


def _text_problem(name: str, got: Array, expected: Expectation) -> str | None:
    """Strings must be equal, unless the reference lists what else is right."""
    want = expected.outputs[name]
    ties = expected.outputs.get(alternatives_of(name))
    real = expected.significant
    # A text for the whole row has no padding.
    real = real if want.shape[: real.ndim] == real.shape else np.ones(len(real), bool)
    sides = [bytes_of(side[real]) for side in (got, want)]
    lists = [None] * len(sides[0]) if ties is None else ties[real].ravel().tolist()
    for served, own, listed in zip(*sides, lists, strict=True):
        if served == own:
            continue
        text = served.decode(errors="replace")
        right = json.loads(listed or "[]")
        if isinstance(right, dict) and "edits" not in right:
            if problem := items_problem(text, right):
                return f"{name} {problem}"
        elif not _is_also_right(text, own.decode(errors="replace"), right):
            return f"{name} is {text!r:.60}, not {own.decode(errors='replace')!r:.60}"
    return None


def _is_also_right(text: str, own: str, right: Any) -> bool:
    """`right` lists other answers, or says how many characters may differ. None allows any."""
    if isinstance(right, dict):
        from rapidfuzz.distance import Levenshtein

        return Levenshtein.distance(text.strip(), own) <= right["edits"]
    return right is None or answer_in(text).split() in map(str.split, right)
