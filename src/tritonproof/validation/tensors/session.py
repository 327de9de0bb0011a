"""A model that takes and gives tensors, once it is bound and its tolerances are measured."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import cached_property
from typing import cast

from tritonproof.core.check_names import CheckName
from tritonproof.core.deployment import Deployment
from tritonproof.core.results import CheckResult, Json, Unaccounted
from tritonproof.core.rounds import Round
from tritonproof.core.sequence_arrays import SHAPES_SUFFIX
from tritonproof.tasks.base import Example
from tritonproof.tasks.finishing.classes import IGNORED
from tritonproof.tasks.finishing.codec import LOGITS
from tritonproof.tensors import Arrays
from tritonproof.validation.comparison import Comparator
from tritonproof.validation.edit_plan import EditPlan
from tritonproof.validation.request_log import RequestLog, Tally
from tritonproof.validation.run import Run
from tritonproof.validation.session import Accepted, Advance, DataComparison, Session
from tritonproof.validation.tensors import data
from tritonproof.validation.tensors.artifact import OpenArtifact, find_artifact
from tritonproof.validation.tensors.calibration import Calibration, naming_refused
from tritonproof.validation.tensors.client import TensorClient
from tritonproof.validation.tensors.comparator import TensorComparator, TensorComparison
from tritonproof.validation.tensors.drift import batch_drift
from tritonproof.validation.tensors.examples import ExampleProbes
from tritonproof.validation.tensors.quantised import QuantisedComparator, serving_comparator

_SCORE_READINGS = (None, LOGITS, "probabilities", "log-probabilities")


class MergingGap(StrEnum):
    """The ways in which a run may leave the merging of requests untested, as its report says."""

    NEVER_MERGED = "merged requests"
    VALUES_UNKNOWN = (
        "the exact values of merged requests, since the reference's rows depend on their batch"
    )


class TensorSession(Session):
    """A bound model, with its probes and its measured tolerances."""

    unit = "request"

    client: TensorClient
    comparator: TensorComparator

    def __init__(
        self, run: Run, deployment: Deployment, client: TensorClient, calibration: Calibration
    ) -> None:
        self.run = run
        self.deployment = deployment
        self.client = client
        self.connection = client.connection
        self.calibration = calibration
        self.task = calibration.interface.task
        self.binding = calibration.interface.binding
        self.plan = calibration.plan
        self._from_examples = ExampleProbes(run, calibration)
        self.examples = run.examples
        self.precision = calibration.comparator.tolerances.precision
        self.comparator = calibration.comparator
        notes = self.binding.notes
        if self.precision.quantised:
            self.comparator, weakness = serving_comparator(
                calibration.comparator, self._quantised_artifact(), deployment, client
            )
            notes += weakness
        # The noise of a quantised reference bounds every row already.
        if not (self.comparator.exact_merged or calibration.noise):
            self.comparator = replace(
                self.comparator, drift=batch_drift(self.comparator, self.plan)
            )
        self.opening_results = [self._signature_result(notes), self._reference_result()]

    @cached_property
    def artifact(self) -> OpenArtifact | None:
        """The file behind the model, if one is at hand. It is loaded when it is first needed."""
        return find_artifact(self.run, self.connection.version, self.calibration.interface)

    @property
    def edit_plan(self) -> EditPlan:
        return self._from_examples.edit_plan

    def spare_rounds(self, check: str) -> Iterable[Sequence[Round]]:
        return self._from_examples.spare_rounds(check)

    @property
    def class_scores(self) -> str | None:
        """The task's name for the first served output that scores every class, if there is one."""
        classes = self.task.classes
        if not classes or len(classes.names) < 2:
            return None
        for port in self.binding.output_ports:
            is_served = self.binding.outputs[port.name].name not in self.client.inner_tensors
            if is_served and port.reading in _SCORE_READINGS:
                return port.name
        return None

    def offers(self) -> Mapping[str, Callable[[], object]]:
        config = self.connection.config
        return {
            "tensors": lambda: True,
            "artifact": lambda: self.artifact,
            "model-reference": lambda: self.run.model_reference,
            "quantised-reference": lambda: self.calibration.noise,
            "recorded-answers": lambda: self.run.recorded_answers,
            "stages": lambda: config.stage_boundaries,
            "paired-states": lambda: config.states and config.crossed_states is not None,
            "class-scores": lambda: self.class_scores,
        }

    def settled_keys(self) -> Json:
        inner = self.client.inner_tensors
        own = {name: each for name, each in self._readings().items() if name not in inner}
        keys: Json = {"readings": own} if own.items() - {(LOGITS, LOGITS)} else {}
        if readings := self.client.signature.box_readings:
            keys["readings"] = dict(readings)
        # With no reference, nothing would tell which of these ways is the right one.
        if len(self.client.answered_ways) > 1:
            keys["input_form"] = self.client.signature.inputs[0].reading
        return keys

    def comparator_for(self, check: str) -> Comparator:
        noise = self.calibration.noise
        if noise is None or check in noise.spared_checks:
            return self.comparator
        return QuantisedComparator(self.comparator, noise.noisy, self.comparator.tolerances)

    def accepted(self, log: RequestLog) -> Accepted:
        plan = self.plan
        binding = self.binding
        dropped = {id(request) for request in log.dropped}
        checks = {seen.check for seen in log.observations}
        rounds = [round for check in plan.checks if check.name in checks for round in check.rounds]
        sent = [each for round in rounds for each in round.requests if id(each) not in dropped]
        outputs = {info.name: True for info in binding.outputs.values()}
        states_rows = binding.capacity.fixed_rows or self.connection.signature.max_batch_size
        return Accepted(
            longest=plan.space.longest_accepted,
            most_rows=binding.capacity.max_rows if states_rows else None,
            ids=plan.space.id_coverage(sent or [plan.together]),
            outputs=outputs | dict.fromkeys(binding.spare_outputs, False),
            why_undefined=self.calibration.reference.why_undefined,
            gaps=(*self._gaps(), *plan.space.gaps),
            unaccounted=list(self._unaccounted()),
            served_names={name: info.name for name, info in binding.outputs.items()},
        )

    def requests_for(self, examples: Sequence[Example]) -> list[Arrays]:
        return [batch.inputs for batch in data.batches_of(self.comparator.codec, examples)]

    def compare_chunk(
        self, examples: Sequence[Example], log: RequestLog, advance: Advance
    ) -> DataComparison:
        codec = self.comparator.codec
        batches = data.batches_of(codec, examples)
        # Where merging may change the numbers, each request goes alone, to be judged exactly.
        in_flight = self.run.standard.load.in_flight if self.comparator.exact_merged else 1
        rounds = data.rounds_of(batches, in_flight)
        step = data.spread(len(examples), len(batches), advance)
        with naming_refused(examples, self.calibration.comparator):
            comparisons = self.exchange(CheckName.DATA, rounds, log, step)
        by_request = {id(each.request): cast(TensorComparison, each) for each in comparisons}
        in_order = [by_request[id(batch.inputs)] for batch in batches]
        own = [self._reference_outputs(each) for each in in_order]
        return DataComparison(
            {CheckName.DATA: Tally.of(comparisons)},
            data.predict(codec, examples, batches, own),
            data.predict(codec, examples, batches, [each.answer or {} for each in in_order]),
        )

    def _quantised_artifact(self) -> OpenArtifact | None:
        """Only a file that shows how it was quantised is fit to judge the server."""
        artifact = self.artifact
        return artifact if artifact and artifact.file.quantisation() else None

    def _unaccounted(self) -> Iterator[Unaccounted]:
        binding = self.binding
        for name in binding.spare_outputs:
            if not name.endswith(SHAPES_SUFFIX):
                yield Unaccounted(name, "an output that the reference has nothing to compare with")
        bound = {info.name for info in binding.inputs.values()}
        for info in binding.signature.inputs:
            if info.name not in bound:
                yield Unaccounted(info.name, "an optional input that the task does not have")
        for name in binding.signature.unread_fields:
            yield Unaccounted(name, "a field that is no part of a box")
        yield from binding.unaccounted
        yield from self.connection.unaccounted
        yield from self.plan.unsent
        yield from self.task.unaccounted(binding, self.run.examples, self.client.answered_ways)
        for name in sorted(self.run.recorded_parameters):
            if not self.comparator.codec.carries_parameter(name):
                yield Unaccounted(name, "a recorded parameter that the reference cannot be given")
        is_bounded = self.comparator.exact_merged or self.comparator.drift or self.calibration.noise
        if self.connection.config.may_merge and not (is_bounded or self.precision.quantised):
            why = "a row's answer depends so much on its batch that a wrong one would not show"
            yield Unaccounted("merged-requests", why)

    def _gaps(self) -> Iterator[str]:
        if left_out := self.run.standard.ruled_out_padding:
            yield f"the padding that the limits rule out ({', '.join(left_out)})"
        if self.plan.is_frugal:
            yield "further batch sizes and bursts, since each row is slow (give --exhaustive)"
        if not self.calibration.comparator.exact_merged:
            yield MergingGap.VALUES_UNKNOWN
        if self.precision.quantised and not (self.calibration.noise and self._quantised_artifact()):
            yield f"errors within the noise of {self.precision.name}, off the data"

    def _reference_outputs(self, comparison: TensorComparison) -> Arrays:
        if not self.precision.quantised:
            return comparison.expected.outputs
        return self.calibration.comparator.expect(comparison.request).outputs

    def _readings(self) -> dict[str, str]:
        """Return what each of a classifier's served outputs was taken to hold."""
        binding = self.binding
        found = {binding.outputs[p.name].name: p.reading for p in binding.output_ports if p.reading}
        if not (self.task.classes and found):
            return {}
        return found | dict.fromkeys(binding.spare_outputs, IGNORED)

    def _signature_result(self, notes: tuple[str, ...]) -> CheckResult:
        tensors = [*self.binding.inputs.values(), *self.binding.outputs.values()]
        detail = ", ".join(dict.fromkeys(f"{tensor.name} {tensor.datatype}" for tensor in tensors))
        readings = self.settled_keys().get("readings", {})
        if taken := [f"'{name}' as {each}" for name, each in readings.items() if each != IGNORED]:
            notes += (f"Read {', '.join(taken)}. To pin that, give --reading NAME=READING.",)
        ways = self.task.preparations(self.binding.signature, self.run.name_map)
        if phrase := ways.get(self.binding.preparation or ""):
            notes += (f"It {phrase}.",)
        if inner := " and ".join(f"'{name}'" for name in self.client.inner_tensors):
            notes += (f"Its answers hide small errors, so {inner} between the steps was compared.",)
        figures = {"readings": self._readings() or readings} if readings else {}
        return CheckResult(
            CheckName.SIGNATURE, "pass", detail, len(tensors), figures=figures, notes=notes
        )

    def _reference_result(self) -> CheckResult:
        detail = "it gave the same outputs twice"
        if not self.calibration.comparator.exact_merged:
            detail += "; its rows depend on their batch, so a merged row may move as far as they do"
        return CheckResult(CheckName.REFERENCE, "pass", detail, 2)
