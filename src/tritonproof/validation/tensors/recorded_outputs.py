"""Hold a deployment to the outputs that a recording holds, as `validation_data`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import cast

from tritonproof.data.recordings.requests import RecordedRequest
from tritonproof.reports.results import CheckResult, Diagnosis
from tritonproof.runners.binding import Binding
from tritonproof.tasks.recorded import is_recorded
from tritonproof.tasks.signature.codec import decoded_step, step_tensors
from tritonproof.tensors import Arrays, row_count, take_rows
from tritonproof.triton.sequence_arrays import stack_sequences
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.comparison import Comparison, Difference
from tritonproof.validation.deployment import Round
from tritonproof.validation.request_log import Tally
from tritonproof.validation.tensors.comparator import TensorComparator, output_errors
from tritonproof.validation.tensors.outputs import RESPONSE, Expectation
from tritonproof.validation.validator import CHUNK_EXAMPLES


def has_recorded_outputs(examples: Sequence[object]) -> bool:
    """Say whether the examples are recorded requests that come with their outputs."""
    first = cast(Sequence[RecordedRequest], examples[:CHUNK_EXAMPLES])
    return is_recorded(examples) and any(each.expected for each in first)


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


@dataclass
class RecordedOutputsCheck(Check):
    """Sends each request or sequence that has recorded outputs alone, and holds it to those."""

    binding: Binding
    comparator: TensorComparator
    name: str = "validation-data"

    def run(self, context: CheckContext) -> CheckResult:
        tally = Tally()
        examples = cast(Iterable[RecordedRequest], context.examples)
        if self.binding.signature.has_steps:
            examples = _as_sequences(examples)
        for example in examples:
            if example.expected:
                tally += Tally.of([self._compare(context, example)])
        result = tally.result(self.name, "the outputs in the file's validation_data", "request")
        reason = "The outputs that were recorded with the requests are not those that are served."
        return replace(result, diagnosis=Diagnosis("unknown", reason))

    def _compare(self, context: CheckContext, example: RecordedRequest) -> Comparison:
        codec = self.comparator.codec
        inputs = codec.collate(codec.encode([example]))
        [outcome] = context.session.deployment.send(Round([inputs]))
        outputs = self._outputs(example)
        rows = list(range(row_count(outputs or inputs)))
        expected = Expectation(outputs, codec.significant(inputs)[rows])
        # A batch of fixed size was filled up with copies.
        if isinstance(outcome, dict) and codec.capacity.fixed_rows:
            outcome = take_rows(outcome, rows)
        errors = output_errors(expected, outcome, (), tight=True)
        differences = tuple(
            replace(each, message=f"at {example.where}, {each.message}")
            for each in errors.differences(self.comparator.tolerances) or [Difference(RESPONSE)]
        )
        return Comparison(inputs, errors.served, codec.traits(inputs), differences * bool(outputs))

    def _outputs(self, example: RecordedRequest) -> Arrays:
        binding = self.binding
        signature = binding.signature
        if not signature.has_steps:
            batched = bool(signature.max_batch_size)
            arrays = example.arrays(example.expected[0], signature.outputs, batched, whole=False)
            return binding.incoming(arrays)
        declared = [replace(info, optional=True) for info in step_tensors(signature.outputs)]
        steps = [decoded_step(example, each, declared, binding) for each in example.expected]
        if len(steps) != len(example.steps):
            raise example.mistake("its validation_data must have outputs for every step. Add them.")
        return binding.incoming(stack_sequences([steps]))
