"""Recognise a response that is the right answer to the wrong wiring."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations

from tritonproof.errors import RequestFailed
from tritonproof.runners import Runner
from tritonproof.tensors import Arrays, is_text
from tritonproof.validation.comparison import Expectation, compare
from tritonproof.validation.judge import Judge
from tritonproof.validation.trial import Failure


def find_swap(failure: Failure, judge: Judge, reference: Runner) -> tuple[str, str, str] | None:
    """'inputs' or 'outputs', and the two names. `reference` takes the failure's inputs."""
    served = failure.ruling.comparison.served
    if not served or not failure.ruling.tight:
        return None
    expected = judge.expect(failure.inputs)

    def explains(outputs: Arrays) -> bool:
        wanted = Expectation(outputs, expected.significant)
        return compare(wanted, served).ratio(failure.ruling.allowed) <= 1

    for first, second, swapped in _swaps(expected.outputs):
        if not is_text(swapped[first]) and explains(swapped):
            return "outputs", first, second
    for first, second, swapped in _swaps(failure.inputs):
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
