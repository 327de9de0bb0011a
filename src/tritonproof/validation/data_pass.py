"""The user's examples through both sides, a chunk at a time, in batches of like length."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tritonproof import progress
from tritonproof.reports.report import Json
from tritonproof.reports.wording import counted
from tritonproof.runners import Runner
from tritonproof.tasks.base import Codec, EncodedRow, Example, Prediction
from tritonproof.tensors import Array, Arrays, is_text
from tritonproof.validation.comparison import Expectation
from tritonproof.validation.trial import Tally, Trial

# Only one chunk's tensors are in memory. Within it, sorting leaves almost no padding.
CHUNK_EXAMPLES = 256
# Larger batches fall out of the CPU's cache, and are slower for each token.
_BATCH_TOKENS = 768
_ROUND_REQUESTS = 4


@dataclass(frozen=True)
class Batch:
    rows: list[EncodedRow]
    inputs: Arrays


@dataclass(frozen=True)
class Predictions:
    reference: list[Prediction | None]
    # None where the server gave nothing usable.
    served: list[Prediction | None]


def chunks(
    codec: Codec, examples: Sequence[Example]
) -> Iterator[tuple[Sequence[Example], list[Batch]]]:
    for start in range(0, len(examples), CHUNK_EXAMPLES):
        chunk = examples[start : start + CHUNK_EXAMPLES]
        groups = _by_length(codec.encode(chunk), codec)
        yield chunk, [Batch(rows, codec.collate(rows)) for rows in groups]


def run_data(
    examples: Sequence[Example], trial: Trial, reference: Runner, in_flight: int
) -> tuple[Json, Predictions]:
    judge, tally, predictions = trial.judge, Tally(), Predictions([], [])
    # Where merging may change the numbers, each request goes alone, so that it is judged tightly.
    together = min(_ROUND_REQUESTS, in_flight) if judge.tight_merged else 1
    with progress.counting("Comparing", len(examples), "examples") as advance:
        for chunk, batches in chunks(judge.codec, examples):
            halves = _Halves(len(chunk), 2 * len(batches))
            expected = []
            for batch in batches:
                expected.append(judge.expect(batch.inputs))
                advance(halves.step())
            served: dict[int, Arrays] = {}
            for indices, asynchronous in _rounds(len(batches), together):
                requests = [batches[index].inputs for index in indices]
                wanted = [expected[index] for index in indices]
                rulings = trial.send("data", tally, requests, wanted, asynchronous)
                for index, ruling in zip(indices, rulings, strict=True):
                    served[index] = ruling.comparison.served
                    advance(halves.step())
            own = [
                wanted.outputs if judge.oracle is reference else reference.run(batch.inputs)
                for batch, wanted in zip(batches, expected, strict=True)
            ]
            in_order = [served[index] for index in range(len(batches))]
            predictions.reference.extend(_predict(judge.codec, chunk, batches, expected, own))
            predictions.served.extend(_predict(judge.codec, chunk, batches, expected, in_order))
    ways = "sync and async" if tally.requests > 1 else "sync"
    about = f"{counted(len(examples), 'example')}, sent {ways}"
    return tally.result("data", about), predictions


def row_outputs(outputs: Arrays, row: int, real: Array) -> Arrays:
    """Without its padding."""
    return {n: a[row, real] if real.ndim and not is_text(a) else a[row] for n, a in outputs.items()}


def predict_alone(
    codec: Codec, runner: Runner, example: Example
) -> tuple[Prediction, list[Arrays]]:
    """One row a request, so that nothing depends on the other examples."""
    rows, outputs = codec.encode([example]), []
    for row in rows:
        inputs = codec.collate([row])
        real = codec.significant(inputs)[0]
        arrays = runner.run(inputs)
        if codec.server_pads:
            arrays = {n: a.ravel() if is_text(a) else a[:, : real.size] for n, a in arrays.items()}
        outputs.append(row_outputs(arrays, 0, real))
    return codec.predict(example, rows, outputs), outputs


class _Halves:
    """Spreads a chunk's examples over the steps of both sides, for the progress count."""

    def __init__(self, examples: int, steps: int) -> None:
        self._marks = (examples * (n + 1) // steps - examples * n // steps for n in range(steps))

    def step(self) -> int:
        return next(self._marks)


def _by_length(rows: list[EncodedRow], codec: Codec) -> Iterator[list[EncodedRow]]:
    capacity = codec.capacity
    batch: list[EncodedRow] = []
    for row in sorted(rows, key=lambda row: row.size):
        too_big = (len(batch) + 1) * row.size > _BATCH_TOKENS and not capacity.fixed_rows
        unequal = bool(batch) and not codec.can_pad and _shapes(row) != _shapes(batch[0])
        if batch and (too_big or unequal or len(batch) == capacity.max_rows):
            yield batch
            batch = []
        batch.append(row)
    yield batch


def _shapes(row: EncodedRow) -> list[tuple[int, ...]]:
    return [array.shape for array in row.arrays.values()]


def _rounds(count: int, together: int) -> Iterator[tuple[Sequence[int], bool]]:
    """Every other batch goes asynchronously, so that both ways see all lengths."""
    yield from (([index], False) for index in range(0, count, 2))
    odd = range(1, count, 2)
    yield from ((odd[start : start + together], True) for start in range(0, len(odd), together))


def _predict(
    codec: Codec,
    examples: Sequence[Example],
    batches: list[Batch],
    expected: list[Expectation],
    outputs: list[Arrays],
) -> Iterator[Prediction | None]:
    found: dict[int, list[tuple[EncodedRow, Arrays]]] = defaultdict(list)
    for batch, wanted, arrays in zip(batches, expected, outputs, strict=True):
        for index, row in enumerate(batch.rows):
            found[row.example].append((row, row_outputs(arrays, index, wanted.significant[index])))
    for number, example in enumerate(examples):
        rows, parts = zip(*sorted(found[number], key=lambda pair: pair[0].part), strict=True)
        yield codec.predict(example, rows, parts) if all(parts) else None
