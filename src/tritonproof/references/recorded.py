"""The outputs that a recording holds beside its requests, as `validation_data`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import cast

from tritonproof.core.binding import Binding
from tritonproof.core.reference import RecordedAnswer
from tritonproof.core.sequence_arrays import stack_sequences
from tritonproof.data.recordings.requests import RecordedRequest
from tritonproof.tasks.recorded import is_recorded
from tritonproof.tasks.signature.codec import decoded_step, step_tensors
from tritonproof.tensors import Arrays

# A file that has outputs has some among its first requests.
_FIRST_REQUESTS = 256


def has_recorded_outputs(examples: Sequence[object]) -> bool:
    """Say whether the examples are recorded requests that come with their outputs."""
    first = cast(Sequence[RecordedRequest], examples[:_FIRST_REQUESTS])
    return is_recorded(examples) and any(each.expected for each in first)


def recorded_answers(examples: Sequence[object], binding: Binding) -> Iterator[RecordedAnswer]:
    """Yield each request or sequence that has recorded outputs, with those in the task's names."""
    requests = cast(Iterable[RecordedRequest], examples)
    if binding.signature.has_steps:
        requests = _as_sequences(requests)
    for request in requests:
        if request.expected:
            yield RecordedAnswer(
                request, request.where, binding.incoming(_outputs(request, binding))
            )


def _as_sequences(examples: Iterable[RecordedRequest]) -> Iterator[RecordedRequest]:
    """Join single requests: perf_analyzer sends a flat list as the steps of one sequence."""
    for is_sequence, group in groupby(examples, lambda each: each.is_sequence):
        if is_sequence:
            yield from group
            continue
        singles = list(group)
        yield replace(
            singles[0],
            where=f"{singles[0].where} and the steps after it",
            steps=[step for each in singles for step in each.steps],
            expected=[step for each in singles for step in each.expected],
            is_sequence=True,
        )


def _outputs(request: RecordedRequest, binding: Binding) -> Arrays:
    signature = binding.signature
    if not signature.has_steps:
        batched = bool(signature.max_batch_size)
        return request.arrays(request.expected[0], signature.outputs, batched, whole=False)
    declared = [replace(info, optional=True) for info in step_tensors(signature.outputs)]
    steps = [decoded_step(request, each, declared, binding) for each in request.expected]
    if len(steps) != len(request.steps):
        raise request.mistake("its validation_data must have outputs for every step. Add them.")
    return stack_sequences([steps])
