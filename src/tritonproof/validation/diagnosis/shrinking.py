"""Cut a failing input, or a failing sequence of requests, down to what matters."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tritonproof.runners import Runner
from tritonproof.tensors import Arrays, row_count, take_rows
from tritonproof.validation.judge import Judge, rule_on_round
from tritonproof.validation.trial import Failure, Observation, Round, Trial

# A race does not show every time.
CONCURRENT_TRIES = 5
_HISTORY_SIZES = (0, 1, 2, 8)


@dataclass(frozen=True)
class Shrunk:
    inputs: Arrays
    # Every experiment on the way, which pins thresholds down exactly.
    observations: list[Observation]


def shrink_input(failure: Failure, subject: Runner, judge: Judge) -> Shrunk:
    codec, observations = judge.codec, []
    # Stay clear of the tolerance, so that the saved case fails on another day too.
    clear = max(1, min(2, failure.ruling.ratio / 2))

    def fails(inputs: Arrays) -> bool:
        ratio = judge.measure(subject, inputs, failure.ruling.allowed).ratio
        observations.append(Observation("shrinking", codec.traits(inputs), ratio))
        return ratio > clear

    def rows(start: int, stop: int) -> Arrays:
        return codec.capacity.fill(take_rows(failure.inputs, list(range(start, stop))))

    count = row_count(failure.inputs)
    stop = bisect_left(range(count), True, lo=1, key=lambda end: fails(rows(0, end)))
    kept = bisect_left(range(stop), True, lo=1, key=lambda size: fails(rows(stop - size, stop)))
    return Shrunk(codec.shrink(rows(stop - kept, stop), fails), observations)


def needed_history(
    failure: Failure, trial: Trial, reset: Callable[[], bool]
) -> Sequence[Round] | None:
    """The fewest earlier rounds after which it fails on a fresh model. None if it never did."""

    def fails_after(earlier: Sequence[Round]) -> bool:
        # Where the model cannot be reloaded, the request itself is the most neutral past.
        # Nor may such a server, which could be production, be sent the whole history again.
        for requests in earlier if reset() else [failure.round, *earlier[-_HISTORY_SIZES[-1] :]]:
            trial.served.send(requests, asynchronous=len(requests) > 1)
        return not trial.judge.measure(trial.served, failure.inputs, failure.ruling.allowed).passed

    earlier = list(failure.earlier)
    for size in sorted({min(size, len(earlier)) for size in (*_HISTORY_SIZES, len(earlier))}):
        if fails_after(suffix := earlier[len(earlier) - size :]):
            return suffix
    return None


def shrink_round(failure: Failure, trial: Trial) -> Round:
    """The shortest start of a concurrent round that still fails readily."""
    judge = trial.judge
    expected = [judge.expect(inputs) for inputs in failure.round]

    def fails(size: int) -> bool:
        outcomes = trial.served.send(failure.round[:size], asynchronous=True)
        rulings = rule_on_round(
            expected[:size], outcomes, failure.ruling.allowed, judge.tight_merged
        )
        return not all(ruling.passed for ruling in rulings)

    sizes = (size for size in (3, 4, 8, 16) if size < len(failure.round))
    steady = (size for size in sizes if all(fails(size) for _ in range(CONCURRENT_TRIES)))
    return failure.round[: next(steady, None)]
