"""The checks of tensor models that do more than send probes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from tritonproof.core.artifact import UnknownScheme
from tritonproof.core.check_names import CheckName
from tritonproof.core.reference import RecordedAnswer
from tritonproof.core.results import CheckResult, Diagnosis
from tritonproof.core.rounds import Round, RunnerSender, in_turn
from tritonproof.errors import RequestFailed
from tritonproof.reports.wording import counted
from tritonproof.tasks.detection.base import DetectionTask
from tritonproof.tensors import row_count, take_rows
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.comparison import Comparison, Difference
from tritonproof.validation.diagnosis.triggers import describe_trigger
from tritonproof.validation.request_log import RequestLog, Tally
from tritonproof.validation.saved_case import SavedCase
from tritonproof.validation.tensors.comparator import output_errors
from tritonproof.validation.tensors.data import predict_alone
from tritonproof.validation.tensors.outputs import RESPONSE, Expectation
from tritonproof.validation.tensors.pictures import differing_pictures
from tritonproof.validation.tensors.recording import TensorRecording
from tritonproof.validation.tensors.session import MergingGap, TensorSession

_EXAMPLES_ALONE = 128


@dataclass
class TensorCheck(Check):
    """A check that works with the session of a tensor model."""

    session: TensorSession


class ConcurrencyCheck(TensorCheck):
    """Sends bursts of requests, and asks the server's statistics whether any were really merged."""

    name = CheckName.CONCURRENCY

    def run(self, context: CheckContext) -> CheckResult:
        probes = self.session.plan.concurrency
        connection = self.session.connection
        if not probes.rounds:
            return replace(probes.run(context), untested=("concurrent requests",))
        before = connection.merged_requests()
        result = probes.run(context)
        after = connection.merged_requests()
        merged = None if before is None or after is None else max(after - before, 0)
        remark = f"{merged} were merged." if merged else self._why_none(merged)
        return replace(
            result,
            detail=f"{result.detail}. {remark}" if result.status == "pass" else result.detail,
            figures={**result.figures, "merged": merged},
            notes=() if merged else (remark,),
            untested=(MergingGap.NEVER_MERGED,)
            if not merged and connection.config.may_merge
            else (),
        )

    def _why_none(self, merged: int | None) -> str:
        if merged is None:
            return "The server gives no statistics, so it is unknown whether requests were merged."
        if self.session.connection.config.may_merge:
            return "The batcher merged none of the concurrent requests, so merging is untested."
        return "The model has no dynamic batching, or takes one row, so no requests were merged."


class DequantisedCheck(TensorCheck):
    """Runs the probes through a quantised file with its rounding undone, in process."""

    name = CheckName.DEQUANTISED
    needs = ("quantised-reference", "artifact")

    def run(self, context: CheckContext) -> CheckResult:
        session = self.session
        artifact = session.artifact
        assert artifact
        assert session.calibration.noise
        modules = context.run.reference.source.inspect_modules()
        try:
            if modules is None:
                raise UnknownScheme("the reference does not expose its weights")
            matrices = (each.values for each in modules.weights() if each.values.ndim == 2)
            sender = RunnerSender(artifact.as_served_with(artifact.file.dequantised(matrices)))
        except UnknownScheme as error:
            gap = f"errors within the noise of {session.precision.name}, off the data"
            detail = f"the file's rounding cannot be undone: {error}"
            return CheckResult(self.name, "skipped", detail, untested=(gap,))
        requests = list({id(each): each for each in session.plan.requests()}.values())
        comparator = session.calibration.noise.dequantised.prepared(requests)
        log = RequestLog()
        for round in in_turn(list(filter(comparator.accepts, requests))):
            log.record(self.name, round, comparator.compare(round, sender.send(round)))
        result = log.total.result(self.name, "the file with its rounding undone", session.unit)
        if result.status != "fail":
            return result
        diagnosis = Diagnosis(
            "export",
            f"{artifact.file.label} is wrong even with its rounding undone, so this is no noise.",
            f"with its rounding undone, {result.detail}",
            describe_trigger(log.observations, None),
        )
        return replace(result, diagnosis=diagnosis)


class StatesCheck(TensorCheck):
    """Fails a config whose states a native backend would pair in another way than it is written."""

    name = CheckName.STATES
    needs = ("paired-states",)

    def run(self, context: CheckContext) -> CheckResult:
        config = self.session.connection.config
        if config.crossed_states:
            problem, fix = config.crossed_states[0]
            diagnosis = Diagnosis("config", f"{fix}.")
            return CheckResult(self.name, "fail", problem, config.states, diagnosis=diagnosis)
        detail = "every backend pairs them as the config does"
        return CheckResult(self.name, "pass", detail, config.states)


class DeclarationsCheck(TensorCheck):
    """Fails a config that misstates an output's type or shape, which clients go by."""

    name = CheckName.DECLARATIONS

    def applies(self, context: CheckContext) -> bool:
        return bool(self.session.client.declarations.firsts)

    def run(self, context: CheckContext) -> CheckResult:
        log = self.session.client.declarations
        problems = [
            f"{problem} in {log.counts[name]} of {counted(log.responses, 'response')}"
            for name, (problem, _) in log.firsts.items()
        ]
        detail = "; ".join(problems)
        if self.name in context.run.standard.ignored:
            return CheckResult(self.name, "skipped", f"ignored: {detail}")
        output, (_, request) = next(iter(log.firsts.items()))
        ensemble = self.session.connection.ensemble()
        maker = ensemble.makers.get(output) if ensemble else None
        recording = request and TensorRecording.of_declarations(
            request, context.run.standard.ignored
        )
        diagnosis = Diagnosis(
            "config",
            f"Its values were compared too. Mend the config, or give --ignore {self.name}.",
            step=maker.name if maker else None,
            kind="declaration",
            count=max(log.counts.values()),
            case=SavedCase(context.run.name, "config", recording) if recording else None,
        )
        return CheckResult(self.name, "fail", detail, log.responses, diagnosis=diagnosis)


class DataCheck(TensorCheck):
    """Sends the user's examples, and adds both sides' metrics to the report."""

    name = CheckName.DATA

    def run(self, context: CheckContext) -> CheckResult:
        data = context.compare_data()
        tally = data.tallies[self.name]
        examples = counted(len(context.session.examples), "example")
        ways = "sync and async" if tally.compared > 1 else "sync"
        result = context.result_of(self.name, f"{examples}, sent {ways}", tally)
        probes = context.log.total.compared - tally.compared
        headline = f"{examples} and {probes} probes match the reference"
        gaps = tuple(context.run.task.gaps_in(data.reference))
        scores = context.score_data()
        result = scores.added_to(replace(result, headline=headline, untested=gaps))
        pictures = differing_pictures(scores, self.session, passed=not tally.failed)
        return replace(result, sections={**result.sections, "pictures": pictures})


class QualityCheck(TensorCheck):
    """Judges answers that may rightly differ, by their metric as a share of the reference's."""

    name = CheckName.QUALITY

    def applies(self, context: CheckContext) -> bool:
        if not context.has_compared_data:
            return False
        return self._is_needed(context) or self._is_rough_detector()

    def _is_needed(self, context: CheckContext) -> bool:
        return self.session.judges_by_scores(context.compare_data(), has_labels=True)

    def _is_rough_detector(self) -> bool:
        """At a lower precision many boxes are at near-ties, and only mAP shows what those cost."""
        session = self.session
        is_rough = isinstance(session.task, DetectionTask) and not session.precision.is_full
        return is_rough and any(example.labelled for example in session.examples)

    def run(self, context: CheckContext) -> CheckResult:
        session = self.session
        result = context.score_data().quality_check(context.run.standard.margin)
        if not self._is_needed(context):
            # Each answer was held to the reference too, so too few examples leave no doubt.
            status = "skipped" if result.status == "inconclusive" else result.status
            reason = f"The {session.precision.name} model lost more quality than the margin allows."
            return replace(result, status=status, diagnosis=Diagnosis("unknown", reason))
        result = replace(result, headline=result.detail)
        if not session.precision.quantised:
            reason = "Its way of resampling costs more quality than the margin allows."
            return replace(result, diagnosis=Diagnosis("serving", reason))
        stage = "export" if session.artifact and session.artifact.file.whole else "unknown"
        reason = f"The {session.precision.name} model lost more quality than the margin allows."
        diagnosis = Diagnosis(stage, reason)
        cause = None if result.status == "pass" else self._loss_from_batching(context)
        if cause is None:
            return replace(result, diagnosis=diagnosis)
        if result.status == "fail":
            return replace(result, diagnosis=diagnosis.hinting(cause))
        return replace(result, diagnosis=diagnosis, notes=(cause,))

    def _loss_from_batching(self, context: CheckContext) -> str | None:
        client = self.session.client
        data = context.compare_data()
        examples = self.session.examples[:_EXAMPLES_ALONE]
        own = data.reference[:_EXAMPLES_ALONE]
        batched: Sequence[Any] = data.served[:_EXAMPLES_ALONE]
        if client.codec.capacity.max_rows == 1 or any(each is None for each in batched):
            return None
        try:
            alone = [predict_alone(client.codec, client, example)[0] for example in examples]
        except RequestFailed:
            return None
        agreements = (context.run.task.agreement(examples, own, side) for side in (batched, alone))
        together, apart = (next(iter(each.values())) for each in agreements)
        gains = np.subtract(apart, together)
        # More than half of the loss must go, and by more than chance explains.
        if 2 * (1 - fmean(apart)) >= 1 - fmean(together) or gains.sum() <= 2 * np.linalg.norm(
            gains
        ):
            return None
        return (
            f"The loss comes from batching: agreement is {fmean(together):.3f} in batches, and "
            f"{fmean(apart):.3f} for each row alone. Dynamic quantisation takes one scale for a "
            "whole batch, so set max_batch_size to 1, or quantise statically."
        )


class RecordedOutputsCheck(TensorCheck):
    """Sends each request or sequence that has recorded outputs alone, and holds it to those."""

    name = CheckName.VALIDATION_DATA
    needs = ("recorded-answers",)

    def run(self, context: CheckContext) -> CheckResult:
        assert context.run.recorded_answers
        answers = context.run.recorded_answers(self.session.binding)
        if CheckName.DATA in context.log.cut_short:
            answers = islice(answers, len(self.session.examples))
        tally = Tally.of(map(self._compare, answers))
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
