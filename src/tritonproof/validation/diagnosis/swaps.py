"""Recognise a response that is the right answer to the wrong wiring."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations

from tritonproof.errors import RequestFailed
from tritonproof.runners import Runner
from tritonproof.tensors import Arrays, is_text
from tritonproof.validation.tensors.comparator import TensorComparison
from tritonproof.validation.tensors.outputs import Expectation, compare_outputs


def find_swap(failed: TensorComparison, reference: Runner) -> tuple[str, str, str] | None:
    """Return "inputs" or "outputs" and two names, if swapping those explains the response."""
    if failed.answer is None or failed.caveat:
        return None

    def explains(outputs: Arrays) -> bool:
        wanted = Expectation(outputs, failed.expected.significant)
        return compare_outputs(wanted, failed.answer).ratio(failed.tolerances) <= 1

    for first, second, swapped in _swaps(failed.expected.outputs):
        if not is_text(swapped[first]) and explains(swapped):
            return "outputs", first, second
    for first, second, swapped in _swaps(failed.request):
        with suppress(RequestFailed):
            if explains(reference.run(swapped)):
                return "inputs", first, second
    return None


def _swaps(arrays: Arrays) -> Iterator[tuple[str, str, Arrays]]:
    for first, second in combinations(arrays, 2):
        if (arrays[first].shape, arrays[first].dtype.kind) == (
            arrays[second].shape,
            arrays[second].dtype.kind,
        ):
            yield first, second, arrays | {first: arrays[second], second: arrays[first]}
