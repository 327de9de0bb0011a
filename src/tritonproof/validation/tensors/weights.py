"""Audit an ONNX file's weights against the reference's, by value and never by name.

An exporter may rename, transpose, fold and round them, so the audit fails nothing. It only says
where probes should look.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tritonproof.model_repository.onnx_graph import load_graph, tensor_values
from tritonproof.tensors import Array

_FEWEST_VALUES = 16
_SAMPLED_VALUES = 512
# Below this likeness of their signs, a stored tensor is some other weight.
_LEAST_LIKENESS = 0.75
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


def audit_weights(model: Any, files: Sequence[Path]) -> WeightAudit:
    """Find each matrix, kernel and table of the model in the files, and compare its values."""
    import torch

    stored = by_shape(array for path in files for array in _stored_tensors(path))
    total = found = 0
    changed = []
    is_intact: dict[int, bool] = defaultdict(lambda: True)
    for name, module in model.named_modules():
        for weight in module.parameters(recurse=False):
            if weight.ndim < 2 or weight.numel() < _FEWEST_VALUES:
                continue
            own = weight.detach().float().cpu().numpy()
            match = likest(own, stored[own.shape])
            total += 1
            found += match is not None
            is_table = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
            places = () if match is None else _changes(own, match, is_table)
            if places:
                changed.append(ChangedWeight(name, is_table, len(own), places))
            if is_table:
                is_only_copy = match is not None and len(stored[own.shape]) == 1
                is_intact[len(own)] &= is_only_copy and not places
    intact = frozenset(size for size, holds in is_intact.items() if holds)
    return WeightAudit(total, found, tuple(changed), intact)


def by_shape(arrays: Iterable[Array]) -> dict[tuple[int, ...], list[Array]]:
    """Group arrays by their shape, with each matrix also transposed."""
    groups = defaultdict(list)
    for array in arrays:
        groups[array.shape].append(array)
        if array.ndim == 2:
            groups[array.shape[::-1]].append(array.T)
    return groups


def _stored_tensors(path: Path) -> Iterator[Array]:
    graph = load_graph(path).graph
    constants = (a.t for node in graph.node if node.op_type == "Constant" for a in node.attribute)
    for tensor in (*graph.initializer, *constants):
        if np.prod(tensor.dims) >= _FEWEST_VALUES and len(tensor.dims) > 1:
            yield tensor_values(tensor, path.parent)


def likest(own: Array, candidates: Sequence[Array]) -> Array | None:
    """Return the candidate that holds the same weight, or None if none does.

    Signs survive rounding and positive scales, and a few changed values do not sway them.
    """
    picks = np.random.default_rng(0).integers(own.size, size=_SAMPLED_VALUES)
    places = np.unravel_index(picks, own.shape)

    def likeness(candidate: Array) -> float:
        values = _centred(candidate[places])
        agree = np.sign(values) == np.sign(own[places])
        return float(np.mean(agree | ((values == 0) & (candidate.itemsize == 1))) * values.any())

    best = max(candidates, key=likeness, default=None)
    return best if best is not None and likeness(best) >= _LEAST_LIKENESS else None


def _centred(stored: Array) -> Array:
    """Unsigned 8-bit weights have their zero near the middle of the range."""
    values = stored.astype(np.float32)
    return values - np.median(values) if stored.dtype == np.uint8 else values


def _changes(own: Array, stored: Array, is_table: bool) -> tuple[tuple[int, int], ...]:
    if stored.itemsize > 1 and np.array_equal(own.astype(stored.dtype), stored):
        return ()
    ours = own.reshape(len(own), -1)
    theirs = _centred(stored).reshape(ours.shape)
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
        allowed = _ROUNDING[stored.itemsize] * (np.abs(expected) + typical) + 1e-7
    excess = np.abs(theirs - expected) / allowed
    # A row that is all zero fits any weights, at a scale of 0.
    excess[~theirs.any(1) & ours.any(1) & (stored.itemsize > 1)] = np.inf
    excess[is_broken | np.isnan(excess)] = np.inf
    worst = excess.max(1)
    rows = [row for row in np.argsort(-worst)[:_MAX_PLACES].tolist() if worst[row] > 1]
    per_input = ours.shape[1] // own.shape[1]
    return tuple((row, int(excess[row].argmax()) // per_input) for row in rows)
