"""Recognise wrong values that are the right ones after a simple change."""

from collections.abc import Iterator

import numpy as np

from tritonproof.tensors import Array
from tritonproof.validation.tensors.comparator import TensorComparison

_WRAPS = (2**32, 2**16, 2**8)


def value_hints(failed: TensorComparison) -> Iterator[str]:
    """Describe each wrong output that has wrapped around, or is only scaled or shifted."""
    real = failed.expected.significant
    for difference in failed.differences if failed.answer else ():
        name = difference.part
        if difference.passed or name not in failed.expected.outputs:
            continue
        want, got = (
            side[name][real].astype(float) for side in (failed.expected.outputs, failed.answer)
        )
        want, got = (side.reshape(len(side), -1) for side in (want, got))
        allowed = failed.tolerances.curves[name].at(want)
        finite = np.isfinite(want).all() and np.isfinite(got).all()
        if finite and (hint := _wrapped(want, got) or _rescaled(want, got, allowed)):
            yield f"{name} {hint}"


def _wrapped(want: Array, got: Array) -> str | None:
    for size in _WRAPS:
        if not ((want - got) % size).any():
            bits = size.bit_length() - 1
            return f"wraps around by {size:,}, so it passes through a type of {bits} bits."
    return None


def _rescaled(want: Array, got: Array, allowed: Array) -> str | None:
    # A few values can be any multiple of one another by chance.
    if want.shape[1] < 4 or not (want.any(axis=1).all() and got.any(axis=1).all()):
        return None
    if (np.abs(got - want - np.median(got - want)) <= allowed).all():
        return f"is right but for a shift of {np.median(got - want):.3g}."
    scales = (got * want).sum(axis=1, keepdims=True) / (want * want).sum(axis=1, keepdims=True)
    if not (np.abs(got - scales * want) <= allowed * np.abs(scales)).all():
        return None
    served_unit, own_unit = (
        np.allclose(np.linalg.norm(s, axis=1), 1, atol=0.01) for s in (got, want)
    )
    factor = (
        f"by {np.median(scales):.3g}" if np.ptp(scales) < 0.01 * abs(scales).max() else "by row"
    )
    cause = ""
    if served_unit != own_unit:
        who = "the served one" if served_unit else "the reference's"
        cause = f" Only {who} has a length of 1, so look at the normalisation."
    return f"has the right direction, and is only scaled, {factor}.{cause}"
