"""The checks, data chunks and investigation of a model that takes and gives tensors."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import cast

from tritonproof.references.cache import CachedReference
from tritonproof.reports.results import CheckResult, Diagnosis, Json
from tritonproof.serving.server import Server
from tritonproof.spec import Limits
from tritonproof.tasks.base import Example, TensorTask
from tritonproof.tasks.finishing.classes import IGNORED
from tritonproof.tasks.finishing.codec import LOGITS
from tritonproof.tensors import Arrays
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.comparison import Comparator
from tritonproof.validation.coverage import Reach
from tritonproof.validation.deployment import ProbeLimits
from tritonproof.validation.diagnosis.tensors import TensorInvestigation
from tritonproof.validation.quality.checks import QualityCheck
from tritonproof.validation.request_log import RequestLog, Tally
from tritonproof.validation.saved_case import SavedCase
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.tensors import data, quantised, stages
from tritonproof.validation.tensors.artifact import OpenArtifact, find_artifact
from tritonproof.validation.tensors.checks import ConcurrencyCheck, DataCheck
from tritonproof.validation.tensors.comparator import TensorComparator, TensorComparison
from tritonproof.validation.tensors.deployment import TensorDeployment
from tritonproof.validation.tensors.dequantised import DequantisedCheck
from tritonproof.validation.tensors.labels import LabelsCheck
from tritonproof.validation.tensors.recorded_outputs import (
    RecordedOutputsCheck,
    has_recorded_outputs,
)
from tritonproof.validation.tensors.recording import TensorRecording
from tritonproof.validation.tensors.refused import naming_refused
from tritonproof.validation.tensors.setup import TensorSetup
from tritonproof.validation.tensors.states import StatesCheck
from tritonproof.validation.validator import DATA, Advance, DataComparison, Session


class TensorSession(Session):
    """A bound deployment, with its probes and its measured tolerances."""

    kind = "tensors"
    unit = "request"

    deployment: TensorDeployment
    comparator: TensorComparator

    def __init__(
        self,
        target: ValidationTarget,
        task: TensorTask,
        reference: CachedReference,
        server: Server,
        deployment: TensorDeployment,
        setup: TensorSetup,
    ) -> None:
        self.target = target
        self.task = task
        self.reference = reference
        self.server = server
        self.deployment = deployment
        self.setup = setup
        self.examples = target.examples
        self.precision = setup.comparator.tolerances.precision
        self.comparator = setup.comparator
        notes = setup.binding.notes
        if self.precision.quantised:
            self.comparator, weakness = quantised.serving_comparator(
                setup.comparator, self.artifact, server, deployment
            )
            notes += weakness
        self.opening_results = [self._signature_result(notes), self._reference_result()]

    @cached_property
    def artifact(self) -> OpenArtifact | None:
        """The ONNX file behind the deployment, run in process, if there is one at hand."""
        return find_artifact(self.target.folder, self.deployment.version, self.setup.baseline)

    @property
    def readings(self) -> dict[str, str]:
        """What each of a classifier's served outputs was taken to hold."""
        binding = self.setup.binding
        ports = binding.output_ports if self.task.classes else ()
        found = {binding.outputs[port.name].name: port.reading for port in ports if port.reading}
        return found | dict.fromkeys(binding.spare_outputs if found else (), IGNORED)

    @property
    def settled_keys(self) -> Json:
        own = {
            name: each for name, each in self.readings.items() if name not in self.deployment.tapped
        }
        return {"readings": own} if own.items() - {(LOGITS, LOGITS)} else {}

    @property
    def concurrency_check(self) -> Check:
        """The check that sends bursts of requests for the batcher to merge."""
        return ConcurrencyCheck(self.setup.plan.concurrency, self.deployment.model)

    def checks(self, context: CheckContext) -> Iterator[Check]:
        plan = self.setup.plan
        yield from (self.concurrency_check if c is plan.concurrency else c for c in plan.checks)
        if self.setup.unrounded and self.artifact:
            requests = list({id(each): each for each in plan.requests()}.values())
            yield DequantisedCheck(self.artifact, self.setup.unrounded, requests)
        # On a native backend, the comparison itself shows how the states are paired.
        if self.server.launcher_name == "embedded":
            yield from StatesCheck.of(self.deployment.model)
        yield DataCheck()
        if has_recorded_outputs(self.examples):
            yield RecordedOutputsCheck(self.setup.binding, self.setup.comparator)
        yield from self._labels_checks()
        if self.target.spec.resampling == "quality" and not self.precision.quantised:
            reason = "Its way of resampling costs more quality than the margin allows."
            if context.data.tallies[DATA].needs_quality:
                yield QualityCheck(Diagnosis("serving", reason))
        if self.precision.quantised:
            stage = "export" if self.artifact and self.artifact.file.whole else "unknown"
            reason = f"The {self.precision.name} model lost more quality than the margin allows."
            yield quantised.QuantisedQualityCheck(Diagnosis(stage, reason))
        model = self.deployment.model
        if stages.boundaries_of(model.config) and not self.task.black_box:
            yield stages.StagesCheck(model, self.reference, self.setup.comparator, plan.together)

    def _labels_checks(self) -> Iterator[Check]:
        classes = self.task.classes
        binding = self.setup.binding
        scores = [
            port.name
            for port in binding.output_ports
            if port.reading in (None, LOGITS, "probabilities", "log-probabilities")
            if binding.outputs[port.name].name not in self.deployment.tapped
        ]
        if classes and len(classes.names) > 1 and scores:
            yield LabelsCheck(self.deployment, scores[0], classes.names, self.setup.plan.alone)

    def comparator_for(self, check: str) -> Comparator:
        noise = self.setup.noise
        if noise is None or check in self.setup.beyond_noise:
            return self.comparator
        return quantised.QuantisedComparator(self.comparator, noise, self.comparator.tolerances)

    def reach(self, log: RequestLog) -> Reach:
        plan = self.setup.plan
        binding = self.setup.binding
        dropped = {id(request) for request in log.dropped}
        checks = {seen.check for seen in log.observations}
        rounds = [round for check in plan.checks if check.name in checks for round in check.rounds]
        sent = [each for round in rounds for each in round.requests if id(each) not in dropped]
        outputs = {info.name: True for info in binding.outputs.values()}
        capacity = binding.capacity
        stated = capacity.fixed_rows or self.deployment.model.signature.max_batch_size
        return Reach(
            plan.space.longest_accepted,
            capacity.max_rows if stated else None,
            plan.space.id_coverage(sent or [plan.together]),
            outputs | dict.fromkeys(binding.spare_outputs, False),
            (*self._gaps(), *plan.space.gaps),
            self.setup.baseline.why_undefined,
        )

    def _gaps(self) -> Iterator[str]:
        left_out = [
            kind for kind in Limits().padding if kind not in self.target.spec.limits.padding
        ]
        if left_out:
            yield f"the padding that the limits rule out ({', '.join(left_out)})"
        if not self.setup.comparator.tight_merged:
            yield "the values of merged requests, since the reference's rows depend on their batch"
        if self.precision.quantised and not (self.setup.noise and self.artifact):
            yield f"errors within the noise of {self.precision.name}, off the data"

    def requests_for(self, examples: Sequence[Example]) -> list[Arrays]:
        return [batch.inputs for batch in data.batches_of(self.comparator.codec, examples)]

    def compare_chunk(
        self, examples: Sequence[Example], log: RequestLog, advance: Advance
    ) -> DataComparison:
        codec = self.comparator.codec
        batches = data.batches_of(codec, examples)
        # Where merging may change the numbers, each request goes alone, to be judged tightly.
        in_flight = ProbeLimits.of(self.target.spec).in_flight
        rounds = data.rounds_of(batches, in_flight if self.comparator.tight_merged else 1)
        step = data.spread(len(examples), len(batches), advance)
        with naming_refused(examples, self.setup.comparator):
            comparisons = self.exchange(DATA, rounds, log, step)
        by_request = {id(each.request): cast(TensorComparison, each) for each in comparisons}
        in_order = [by_request[id(batch.inputs)] for batch in batches]
        own = [self._reference_outputs(each) for each in in_order]
        return DataComparison(
            {DATA: Tally.of(comparisons)},
            data.predict(codec, examples, batches, own),
            data.predict(codec, examples, batches, [each.answer or {} for each in in_order]),
        )

    def investigate(self, log: RequestLog) -> tuple[Diagnosis, SavedCase]:
        assert log.failure
        name = self.target.name
        investigation = TensorInvestigation(log, self, partial(self.server.reset, name))
        diagnosis, rounds = investigation.explain()
        recording = TensorRecording.of(
            log.failure, rounds, self.setup.binding, self.deployment.tapped
        )
        return diagnosis, SavedCase(name, diagnosis.stage, recording)

    def _reference_outputs(self, comparison: TensorComparison) -> Arrays:
        if self.comparator is self.setup.comparator:
            return comparison.expected.outputs
        return self.setup.comparator.expect(comparison.request).outputs

    def _signature_result(self, notes: tuple[str, ...]) -> CheckResult:
        binding = self.setup.binding
        tensors = [*binding.inputs.values(), *binding.outputs.values()]
        detail = ", ".join(f"{tensor.name} {tensor.datatype}" for tensor in tensors)
        readings = self.settled_keys.get("readings", {})
        if taken := [f"'{name}' as {each}" for name, each in readings.items() if each != IGNORED]:
            notes += (f"Read {', '.join(taken)}. To pin that, give --reading NAME=READING.",)
        if tapped := " and ".join(f"'{name}'" for name in self.deployment.tapped):
            notes += (
                f"Its answers hide small errors, so {tapped} between the steps was compared.",
            )
        figures = {"readings": self.readings} if readings else {}
        return CheckResult("signature", "pass", detail, len(tensors), figures=figures, notes=notes)

    def _reference_result(self) -> CheckResult:
        detail = "it gave the same outputs twice"
        if not self.setup.comparator.tight_merged:
            detail += (
                "; its rows depend on their batch, so a merged row need only be nearest its own"
            )
        return CheckResult("reference", "pass", detail, 2)
