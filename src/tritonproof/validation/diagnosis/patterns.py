"""Recognise wrong values that are the right ones after a simple change, such as a swap."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations

import numpy as np

from tritonproof.core.runner import Runner
from tritonproof.errors import RequestFailed
from tritonproof.tasks.detection.boxes import BOX_OUTPUTS
from tritonproof.tensors import Array, Arrays, is_text
from tritonproof.validation.request_log import RequestLog
from tritonproof.validation.tensors.comparator import TensorComparison
from tritonproof.validation.tensors.outputs import Expectation, compare_outputs
from tritonproof.validation.tensors.session import TensorSession
from tritonproof.validation.tolerances import Tolerances

_USUAL_PLACES = range(1, 6)
_WRAPS = (2**32, 2**16, 2**8)
# As a share of an output's magnitude.
_HALF_PRECISION_ERROR = 0.02


def value_hints(failed: TensorComparison) -> Iterator[str]:
    """Describe each wrong output that has wrapped around, or is only scaled, shifted or rounded."""
    if not failed.answer:
        return
    real = failed.expected.significant
    for difference in failed.differences:
        name = difference.part
        if difference.passed or name not in failed.expected.outputs or name in BOX_OUTPUTS:
            continue
        want, got = (
            side[name][real].astype(float) for side in (failed.expected.outputs, failed.answer)
        )
        want, got = (side.reshape(len(side), -1) for side in (want, got))
        allowed = failed.tolerances.curves[name].at(want)
        finite = np.isfinite(want).all() and np.isfinite(got).all()
        if finite and (hint := _wrapped(want, got) or _rescaled(want, got, allowed)):
            yield f"{name} {hint}"
        elif finite and (places := _decimal_places(want, got, allowed)):
            yield (
                f"{name} is right but for rounding to {places} decimal places. If that is meant, "
                f"put in a spec: 'tolerances: {{{name}: 1e-{places}}}'."
            )


def _wrapped(want: Array, got: Array) -> str | None:
    for size in _WRAPS:
        if not ((want - got) % size).any():
            bits = size.bit_length() - 1
            return f"wraps around by {size:,}, so it passes through a type of {bits} bits."
    return None


def _decimal_places(want: Array, got: Array, allowed: Array) -> int | None:
    """Return the places that the answer was rounded to, if that explains all of its error."""
    if (got == got.round()).all():
        return None
    for places in _USUAL_PLACES:
        # The text was read back into fp32.
        is_round = np.allclose(got, got.round(places), rtol=2e-7, atol=0)
        if is_round and (np.abs(got - want) <= 10.0**-places / 2 + allowed).all():
            return places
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


def find_swap(failed: TensorComparison, reference: Runner) -> tuple[str, str, str] | None:
    """Return "inputs" or "outputs" and two names, if swapping those explains the response."""
    if failed.answer is None or failed.caveat:
        return None

    def explains(outputs: Arrays) -> bool:
        wanted = Expectation(outputs, failed.expected.significant)
        return compare_outputs(wanted, failed.answer).ratio(failed.tolerances) <= 1

    for first, second, swapped in _swaps(failed.expected.outputs):
        are_served = {first, second} <= failed.answer.keys() - set(BOX_OUTPUTS)
        if are_served and not is_text(swapped[first]) and explains(swapped):
            return "outputs", first, second
    for first, second, swapped in _swaps(failed.request):
        with suppress(RequestFailed):
            if explains(reference.run(swapped)):
                return "inputs", first, second
    return None


def _swaps(arrays: Arrays) -> Iterator[tuple[str, str, Arrays]]:
    for first, second in combinations(arrays, 2):
        one, other = arrays[first], arrays[second]
        if one.shape == other.shape and one.dtype.kind == other.dtype.kind:
            yield first, second, arrays | {first: other, second: one}


def precision_hints(
    session: TensorSession, log: RequestLog, tolerances: Tolerances
) -> Iterator[str]:
    """Yield a hint for each sign that the deployment computes at a lower precision."""
    if not session.precision.is_full:
        return
    is_about_values = all(cause.kind == "values" for cause in log.failures)
    stored = session.artifact.file.stored_precision() if session.artifact else "fp32"
    if stored != "fp32":
        yield f"The graph holds {stored} weights. If so meant, pass --precision {stored}."
    elif not session.run.model_reference and is_about_values and _are_small(log, tolerances):
        yield "The error is of the size that fp16 makes. If so meant, pass --precision fp16."
    if session.connection.description.get("tf32", "off") != "off":
        yield "The server may be using TF32. If that is meant, pass --precision tf32."


def _are_small(log: RequestLog, tolerances: Tolerances) -> bool:
    table = log.tolerance_table(tolerances)
    errors = {part: row["largest_error"] for part, row in table.items() if row["largest_error"]}
    is_over = any((row["margin"] or 1) < 1 for row in table.values())
    return is_over and all(
        error <= _HALF_PRECISION_ERROR * tolerances.rounding[part].scale
        for part, error in errors.items()
    )
