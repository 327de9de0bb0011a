"""Audit a file's weights against the reference's, by value and never by name.

An exporter may rename, transpose, fold and round them, so the audit fails nothing. It only says
where probes should look.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tritonproof.core.reference import Weight
from tritonproof.core.weight_matching import by_shape, centred, likest
from tritonproof.tensors import Array

_FEWEST_VALUES = 16
# How far rounding may move a weight, as a share of its own size, by the bytes that it is stored in.
_ROUNDING = {2: 8e-3, 4: 1e-5, 8: 1e-5}
_MAX_PLACES = 256


@dataclass(frozen=True)
class ChangedWeight:
    """A weight of the reference that the file holds with other values."""

    module: str
    # Whether inputs pick its rows by id.
    is_table: bool
    row_count: int
    # The output unit (or the table's row) and the input unit of the changes, the largest first.
    places: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class WeightAudit:
    """How many of the reference's weights were looked for and found, and which differ."""

    total: int
    found: int
    changed: tuple[ChangedWeight, ...]
    # The row counts for which every table is unchanged, and has no second copy that could differ.
    intact_tables: frozenset[int] = frozenset()


def audit_weights(
    weights: Iterable[Weight], in_file: Iterable[Array], rounding: float = 0.0
) -> WeightAudit:
    """Find each matrix, kernel and table of the reference in the file, and compare its values.

    `rounding` is the share by which the declared precision may move a weight.
    """
    stored = by_shape(in_file)
    total = found = 0
    changed = []
    is_intact: dict[int, bool] = defaultdict(lambda: True)
    for weight in weights:
        own = weight.values
        if own.size < _FEWEST_VALUES:
            continue
        match = likest(own, stored[own.shape])
        total += 1
        found += match is not None
        places = () if match is None else _changes(own, match, weight.is_table, rounding)
        if places:
            changed.append(ChangedWeight(weight.module, weight.is_table, len(own), places))
        if weight.is_table:
            is_only_copy = match is not None and len(stored[own.shape]) == 1
            is_intact[len(own)] &= is_only_copy and not places
    intact = frozenset(size for size, holds in is_intact.items() if holds)
    return WeightAudit(total, found, tuple(changed), intact)


def _changes(
    own: Array, stored: Array, is_table: bool, rounding: float
) -> tuple[tuple[int, int], ...]:
    if stored.itemsize > 1 and np.array_equal(own.astype(stored.dtype), stored):
        return ()
    ours = own.reshape(len(own), -1)
    theirs = centred(stored).reshape(ours.shape)
    # One NaN would spread to every scale, and then compare as no change at all.
    is_broken = ~(np.isfinite(ours) & np.isfinite(theirs))
    ours, theirs = (np.where(is_broken, 0, side) for side in (ours, theirs))
    # Folding and quantising give each output unit a scale of its own.
    scales = (ours * theirs).sum(1) / np.maximum((ours * ours).sum(1), 1e-30)
    usual = np.median(scales)
    if is_table or np.mean(np.isclose(scales, usual, rtol=1e-3)) > 0.5:
        scales = np.full_like(scales, usual)
    elif stored.dtype == np.int8:
        # Beside an outlier most of a row rounds to zero, which biases the fit but not its peak.
        peaks = np.abs(theirs).max(1) / np.maximum(np.abs(ours).max(1), 1e-30)
        scales = np.where(np.abs(theirs - ours * peaks[:, None]).max(1) <= 1, peaks, scales)
    expected = ours * scales[:, None]
    if stored.itemsize == 1:
        allowed = np.ones_like(expected) * (2 if stored.dtype == np.uint8 else 1)
    else:
        typical = np.abs(expected).mean(1, keepdims=True)
        allowed = max(_ROUNDING[stored.itemsize], rounding) * (np.abs(expected) + typical) + 1e-7
    excess = np.abs(theirs - expected) / allowed
    # A row that is all zero fits any weights, at a scale of 0.
    excess[~theirs.any(1) & ours.any(1) & (stored.itemsize > 1)] = np.inf
    excess[is_broken | np.isnan(excess)] = np.inf
    worst = excess.max(1)
    rows = [row for row in np.argsort(-worst)[:_MAX_PLACES].tolist() if worst[row] > 1]
    per_input = ours.shape[1] // own.shape[1]
    return tuple((row, int(excess[row].argmax()) // per_input) for row in rows)
