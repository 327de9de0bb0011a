"""Turn a chunk of examples into batches of like length, and their outputs into predictions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from tritonproof.core.rounds import Round, in_turn
from tritonproof.core.runner import Runner
from tritonproof.tasks.base import Example
from tritonproof.tasks.codec import Codec, EncodedRow, Prediction
from tritonproof.tensors import Array, Arrays, batch_kind, is_text
from tritonproof.validation.session import Advance

# Larger batches fall out of the CPU's cache, and are slower for each token.
_BATCH_TOKENS = 768
_ROUND_REQUESTS = 4


@dataclass(frozen=True)
class DataBatch:
    """Some encoded rows, and the request that carries them."""

    rows: list[EncodedRow]
    inputs: Arrays


def batches_of(codec: Codec, examples: Sequence[Example]) -> list[DataBatch]:
    """Encode the examples, and batch their rows by length, which leaves almost no padding."""
    groups = _by_length(codec.encode(examples), codec)
    return [DataBatch(rows, codec.collate(rows)) for rows in groups]


def rounds_of(batches: Sequence[DataBatch], in_flight: int) -> list[Round]:
    """Send every other batch asynchronously, so that both ways see all lengths."""
    requests = [batch.inputs for batch in batches]
    odd = requests[1::2]
    size = min(_ROUND_REQUESTS, in_flight)
    groups = (odd[start : start + size] for start in range(0, len(odd), size))
    return [*in_turn(requests[::2]), *map(Round.together, groups)]


def spread(examples: int, requests: int, advance: Advance) -> Advance:
    """Return a counter of requests that advances a progress bar of examples."""
    marks = (examples * (n + 1) // requests - examples * n // requests for n in range(requests))
    return lambda count: advance(sum(next(marks) for _ in range(count)))


def row_outputs(outputs: Arrays, row: int, real: Array) -> Arrays:
    """Return one row of each output, without its padding."""
    return {n: a[row, real] if _has_positions(a, real) else a[row] for n, a in outputs.items()}


def _has_positions(array: Array, real: Array) -> bool:
    """Beside outputs for each token, a text may be one for the whole row."""
    return bool(real.ndim) and (not is_text(array) or array.shape[1:2] == real.shape)


def predict_alone(
    codec: Codec, runner: Runner, example: Example
) -> tuple[Prediction, list[Arrays]]:
    """Predict with one row to a request, so that nothing depends on other examples.

    The outputs of each row are returned too.
    """
    rows = codec.encode([example])
    outputs = []
    for row in rows:
        inputs = codec.collate([row])
        real = codec.significant(inputs)[0]
        arrays = runner.run(inputs)
        if codec.server_pads:
            arrays = {n: a[:, : real.size] if a.ndim > 1 else a for n, a in arrays.items()}
        outputs.append(row_outputs(arrays, 0, real))
    return codec.predict(example, rows, outputs), outputs


def predict(
    codec: Codec, examples: Sequence[Example], batches: list[DataBatch], outputs: list[Arrays]
) -> tuple[Prediction | None, ...]:
    """Return each example's prediction from the batches' outputs, or None if some are missing."""
    found: dict[int, list[tuple[EncodedRow, Arrays]]] = defaultdict(list)
    for batch, arrays in zip(batches, outputs, strict=True):
        significant = codec.significant(batch.inputs)
        for index, row in enumerate(batch.rows):
            found[row.example].append((row, row_outputs(arrays, index, significant[index])))
    predictions = []
    for number, example in enumerate(examples):
        rows, parts = zip(*sorted(found[number], key=lambda pair: pair[0].part), strict=True)
        predictions.append(codec.predict(example, rows, parts) if all(parts) else None)
    return tuple(predictions)


def _by_length(rows: list[EncodedRow], codec: Codec) -> Iterator[list[EncodedRow]]:
    capacity = codec.capacity
    for _, group in groupby((row for row in rows if row.whole_request), lambda row: row.example):
        own = list(group)
        yield from (
            own[at : at + capacity.max_rows] for at in range(0, len(own), capacity.max_rows)
        )
    batch: list[EncodedRow] = []
    loose = (row for row in rows if not row.whole_request)
    for row in sorted(
        loose, key=lambda row: (row.size, () if codec.can_pad else batch_kind(row.arrays))
    ):
        too_big = (len(batch) + 1) * row.size > _BATCH_TOKENS and not capacity.fixed_rows
        unequal = (
            bool(batch)
            and not codec.can_pad
            and batch_kind(row.arrays) != batch_kind(batch[0].arrays)
        )
        if batch and (too_big or unequal or len(batch) == capacity.max_rows):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch
