"""Hold a deployment to the outputs that were recorded with its requests."""

from dataclasses import replace

from tritonproof.core.check_names import CheckName
from tritonproof.core.reference import RecordedAnswer
from tritonproof.core.results import CheckResult, Diagnosis
from tritonproof.core.rounds import Round
from tritonproof.tensors import row_count, take_rows
from tritonproof.validation.checks import CheckContext
from tritonproof.validation.comparison import Comparison, Difference
from tritonproof.validation.request_log import Tally
from tritonproof.validation.tensors.checks import TensorCheck
from tritonproof.validation.tensors.comparator import output_errors
from tritonproof.validation.tensors.outputs import RESPONSE, Expectation


class RecordedOutputsCheck(TensorCheck):
    """Sends each request or sequence that has recorded outputs alone, and holds it to those."""

    name = CheckName.VALIDATION_DATA
    needs = ("recorded-answers",)

    def run(self, context: CheckContext) -> CheckResult:
        assert context.run.recorded_answers
        tally = Tally.of(map(self._compare, context.run.recorded_answers(self.session.binding)))
        result = tally.result(self.name, "the outputs in the file's validation_data", "request")
        reason = "The outputs that were recorded with the requests are not those that are served."
        return replace(result, diagnosis=Diagnosis("unknown", reason))

    def _compare(self, recorded: RecordedAnswer) -> Comparison:
        comparator = self.session.calibration.comparator
        codec = comparator.codec
        inputs = codec.collate(codec.encode([recorded.example]))
        [outcome] = self.session.client.send(Round([inputs]))
        if not recorded.outputs:
            return Comparison(inputs, None, codec.traits(inputs), ())
        rows = list(range(row_count(recorded.outputs)))
        expected = Expectation(recorded.outputs, codec.significant(inputs)[rows])
        # A batch of fixed size was filled up with copies.
        if isinstance(outcome, dict) and codec.capacity.fixed_rows:
            outcome = take_rows(outcome, rows)
        errors = output_errors(expected, outcome, (), exact=True)
        differences = tuple(
            replace(each, message=f"at {recorded.where}, {each.message}")
            for each in errors.differences(comparator.tolerances) or [Difference(RESPONSE)]
        )
        return Comparison(inputs, errors.served, codec.traits(inputs), differences)
