"""Measure how far the tensors of one response are from those that were expected."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tritonproof.reports.wording import brief
from tritonproof.tasks.detection.boxes import BOX_OUTPUTS, POSITION
from tritonproof.tasks.detection.matching import compare_boxes
from tritonproof.tasks.finishing.items import ItemsVerdict, UnknownField, judge_items
from tritonproof.tasks.finishing.json_answers import answer_in, keys_beside_answer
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
from tritonproof.validation.comparison import Cause, Difference, contrast
from tritonproof.validation.tolerances import Tolerances

# The part that a difference names when it is about a response as a whole.
RESPONSE = "response"
# How much nearer another row must be before a lossy row counts as that row's answer.
_NEARER = 0.8
# In a shorter row, noise alone can bring another row's answer nearer. So such a row must also be
# this many times further from its own answer than another batch moves it.
_TELLING_VALUES = 16
_NEAR_DRIFTS = 3
_FAR_DRIFTS = 16
_LOST_ZEROS = "lacks the zero bytes at its end (np.bytes_ drops them, and dtype=object does not)"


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
        return replace(
            self, outputs={names.get(name, name): array for name, array in self.outputs.items()}
        )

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
    # The values in JSON under keys that we do not know, each with its output.
    unknown_fields: tuple[tuple[str, UnknownField], ...] = ()
    # That of `problem`.
    cause: Cause | None = None
    # How many rows were left out, since the reference's boxes there are all at near-ties.
    undefined_rows: int = 0

    @classmethod
    def misshapen(cls, output: str, problem: str) -> "OutputErrors":
        """Return the errors of a response whose values cannot be compared."""
        return cls(problem=f"{output} {problem}", cause=Cause("shape", output))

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
        found = [Difference.fault(RESPONSE, self.problem, self.cause)] if self.problem else []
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
    if POSITION not in expected.outputs:
        return _compare_arrays(expected, served, exact_text)
    boxes = compare_boxes(expected.outputs, served, expected.significant, exact_text)
    if not boxes.gaps:
        return OutputErrors(problem=boxes.problem, cause=Cause("shape", POSITION))
    others = {name: array for name, array in expected.outputs.items() if name not in BOX_OUTPUTS}
    errors = _compare_arrays(replace(expected, outputs=others), served, exact_text)
    if errors.cause:
        return errors
    return OutputErrors(
        boxes.gaps | errors.gaps,
        expected.outputs,
        boxes.problem or errors.problem,
        {name: served[name] for name in BOX_OUTPUTS if name in served} | errors.served,
        errors.unknown_fields,
        undefined_rows=boxes.undefined_rows,
    )


def _compare_arrays(expected: Expectation, served: Arrays, exact_text: bool) -> OutputErrors:
    usable = {}
    gaps = {}
    problems = []
    unknown = []
    served = in_expected_order(served, expected.outputs)
    for name, want in expected.outputs.items():
        if name.endswith(ALTERNATIVES_SUFFIX):
            continue
        if name not in served:
            return OutputErrors.misshapen(name, "is missing from the response")
        others = expected.outputs.get(alternatives_of(name))
        # An output for each token, beside others for each row, says itself what is padding.
        own_mask = others if others is not None and others.dtype == bool else None
        got = _aligned(served[name], want, expected.server_pads or own_mask is not None)
        if is_text(want) != is_text(got) or (want.dtype.kind == "f") != (got.dtype.kind == "f"):
            return OutputErrors.misshapen(name, f"has the type {got.dtype}, not {want.dtype}")
        if got.shape != want.shape:
            shapes = f"{list(got.shape)}, not {list(want.shape)}"
            return OutputErrors.misshapen(name, f"has shape {shapes}")
        usable[name] = got
        if not is_text(want):
            significant = expected.significant if own_mask is None else own_mask
            problems.append(_finiteness_problem(name, got, want, significant))
            gaps[name] = _distances(got, want, significant)
            if others is not None and others.shape == want.shape and is_text(others):
                gaps[name][_among(got, others, gaps[name] > 0)] = 0
        elif exact_text:
            verdict = _judge_text(name, got, expected)
            problems.append(verdict.problem and f"{name} {verdict.problem}")
            unknown += [(name, each) for each in verdict.unknown]
    problem = next(filter(None, problems), None)
    return OutputErrors(gaps, expected.outputs, problem, usable, tuple(unknown))


def drift_problem(errors: OutputErrors, drift: Mapping[str, float]) -> str | None:
    """Describe an output that is much further off than a change of batch moves the reference."""
    for name in errors.gaps.keys() & drift.keys():
        error = float(errors.gaps[name].max(initial=0))
        if error > _FAR_DRIFTS * drift[name]:
            moves = f"other batches move the reference by {brief(drift[name])}"
            return f"{name} differs by {brief(error)}, and {moves}"
    return None


def stray_row(
    served: Arrays, own: Expectation, everyone: Sequence[Expectation], drift: Mapping[str, float]
) -> str | None:
    """Describe a row that is nearer to another row's answer than to its own, if there is one.

    This is the test for outputs that rightly move with their batch, by up to about `drift`.
    """
    names = [n for n, array in served.items() if array.dtype.kind == "f" and n not in BOX_OUTPUTS]
    names = [name for name in names if alternatives_of(name) not in own.outputs] or names
    if not names:
        return None
    noise = _NEAR_DRIFTS * max(drift.get(name, np.inf) for name in names)
    for row, real in enumerate(own.significant):
        values = _row_values(served, names, real)[row]
        is_short = len(values) < _TELLING_VALUES * len(names)
        if (
            is_short
            and np.abs(values - _row_values(own.outputs, names, real)[row]).max(initial=0) <= noise
        ):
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


def _judge_text(name: str, got: Array, expected: Expectation) -> ItemsVerdict:
    """Strings must be equal, unless the reference lists what else is right."""
    want = expected.outputs[name]
    ties = expected.outputs.get(alternatives_of(name))
    real = expected.significant
    # A text for the whole row has no padding.
    real = real if want.shape[: real.ndim] == real.shape else np.ones(len(real), bool)
    sides = [bytes_of(side[real]) for side in (got, want)]
    lists = [None] * len(sides[0]) if ties is None else ties[real].ravel().tolist()
    unknown: list[UnknownField] = []
    for served, own, listed in zip(*sides, lists, strict=True):
        if served == own:
            continue
        if served == own.rstrip(b"\0"):
            return ItemsVerdict(_LOST_ZEROS)
        text = served.decode(errors="replace")
        right = json.loads(listed or "[]")
        if isinstance(right, dict) and not right.keys() & {"edits", "starts"}:
            verdict = judge_items(text, right)
            if verdict.problem:
                return verdict
            unknown += verdict.unknown
        elif _is_also_right(text, own.decode(errors="replace"), right):
            unknown += [UnknownField(f".{key}", "", False) for key in keys_beside_answer(text)]
        else:
            return ItemsVerdict(contrast(text, own.decode(errors="replace")))
    return ItemsVerdict(None, tuple(unknown))


def _is_also_right(text: str, own: str, right: Any) -> bool:
    """`right` lists other answers, or their starts, or how many characters may differ.

    None allows any.
    """
    if isinstance(right, dict) and "starts" in right:
        return text.startswith(tuple(right["starts"]))
    if isinstance(right, dict):
        from rapidfuzz.distance import Levenshtein

        return Levenshtein.distance(text.strip(), own) <= right["edits"]
    return right is None or answer_in(text).split() in map(str.split, right)
