"""Probe both sides of the places at which an opaque reference's label changes."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.core.rounds import in_turn
from tritonproof.core.runner import Runner
from tritonproof.core.standard import Standard
from tritonproof.errors import RequestFailed
from tritonproof.tasks.codec import Codec
from tritonproof.tensors import Array, Arrays, joined, row_count, take_rows
from tritonproof.validation.checks import ProbeCheck

_ROWS = 64
_PAIRS = 8
# The last points are a thousandth of a pair's distance apart, which is far above rounding.
_HALVINGS = 10


def boundary_checks(codec: Codec, reference: Runner, standard: Standard) -> Iterator[ProbeCheck]:
    """Yield the `boundaries` check, if the reference turns floats into labels.

    A wrong threshold changes only the labels of rows that are near it, and data has few of those.
    """
    space = codec.space(standard.random("boundaries"))
    size = codec.capacity.rows_for(_ROWS)
    with suppress(RequestFailed, ValueError):
        rows = space.batch(size, 1)
        if not any(a.dtype.kind == "f" for a in rows.values()):
            return
        if not any(_labels(reference, rows, codec)):
            return
        rows = joined([rows, *(space.batch(size, 1) for _ in range(_ROWS // size - 1))])
        if points := _bisect(rows, reference, codec):
            requests = codec.capacity.batches(joined(points), _ROWS)
            about = "rows on both sides of where the reference's label changes"
            yield ProbeCheck(CheckName.BOUNDARIES, about, in_turn(requests))


def _bisect(rows: Arrays, reference: Runner, codec: Codec) -> list[Arrays]:
    labels = _labels(reference, rows, codec)
    starts = [n for n in range(1, len(labels)) if labels[n] != labels[n - 1]][:_PAIRS]
    if not starts:
        return []
    near, far = (take_rows(rows, [n - back for n in starts]) for back in (0, 1))
    floats = [name for name, array in rows.items() if array.dtype.kind == "f"]
    points = []
    for _ in range(_HALVINGS):
        middle = near | {name: _between(near[name], far[name], rows[name]) for name in floats}
        same = np.equal(_labels(reference, middle, codec), [labels[n] for n in starts])
        for name in floats:
            near[name][same] = middle[name][same]
            far[name][~same] = middle[name][~same]
        points.append(middle)
    return points


def _between(one: Array, other: Array, everyone: Array) -> Array:
    """A column of whole numbers may hold categories, which have nothing between them."""
    return np.where((everyone % 1 == 0).all(axis=0), one, (one + other) / 2)


def _labels(reference: Runner, rows: Arrays, codec: Codec) -> list[str]:
    """Return each row's strings and integers, for outputs that have one value in a row."""
    found = []
    for batch in codec.capacity.batches(rows, _ROWS):
        outputs = reference.run(batch).values()
        single = [a.ravel() for a in outputs if a.dtype.kind != "f" and a.size == row_count(batch)]
        found += ["|".join(str(a[row]) for a in single) for row in range(row_count(batch))]
    return found[: row_count(rows)]
