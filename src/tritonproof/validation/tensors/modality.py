"""Validate a model that takes and gives tensors."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from tritonproof import progress
from tritonproof.core.artifact import Declaration
from tritonproof.core.deployment import Deployment, OpenDeployment, TensorConnection
from tritonproof.core.precisions import ONLY_FOR_GENERATION
from tritonproof.core.results import Diagnosis
from tritonproof.core.rounds import attempt
from tritonproof.errors import LoadRefused, SignatureMismatch, TritonproofError
from tritonproof.tasks.base import Example, TensorTask
from tritonproof.tasks.codec import Prediction
from tritonproof.tensors import Signature, is_text
from tritonproof.validation import golden
from tritonproof.validation.checks import Check
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.diagnosis import refusals
from tritonproof.validation.diagnosis.tensors import TensorInvestigation
from tritonproof.validation.edit_checks import edit_checks
from tritonproof.validation.modality import Modality
from tritonproof.validation.request_log import RequestLog
from tritonproof.validation.run import Run
from tritonproof.validation.saved_case import SavedCase
from tritonproof.validation.session import chunks_of
from tritonproof.validation.tensors import checks
from tritonproof.validation.tensors.calibration import Calibration, calibrate, first_batch, plan_for
from tritonproof.validation.tensors.checks import RecordedOutputsCheck
from tritonproof.validation.tensors.client import TensorClient, open_client, require_readable
from tritonproof.validation.tensors.data import batches_of, predict_alone
from tritonproof.validation.tensors.examples import ExampleProbes
from tritonproof.validation.tensors.interface import Interface
from tritonproof.validation.tensors.labels import LabelsCheck, OpaqueLabelsCheck
from tritonproof.validation.tensors.range_check import RangeCheck
from tritonproof.validation.tensors.recording import TensorRecording
from tritonproof.validation.tensors.reference import bound_reference, model_runner
from tritonproof.validation.tensors.session import TensorSession
from tritonproof.validation.tensors.stages import StagesCheck, reference_boundaries

# A fault that needs more rounds than this to show may need fewer where it first showed.
_SHORT_PAST = 3


class TensorModality(Modality):
    """The modality of every `TensorTask`."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert isinstance(run.task, TensorTask)
        self._task = run.task
        if run.standard.declared_precision in ONLY_FOR_GENERATION:
            raise run.standard.mistake(
                "precision", "fp8 and int4 are for engines that generate text. Give int8."
            )
        # Kept, so that what ran before the server started is not run again beside it.
        self._calibrations: dict[Signature, Calibration] = {}

    def prepare(self) -> None:
        files = self.run.files
        if files and self.run.model_reference and (signature := files.certain_signature()):
            with suppress(TritonproofError, ReferenceFailed):
                self._calibration(signature)

    def run_reference_first(self, open_deployment: OpenDeployment) -> None:
        run = self.run
        if run.model_reference is None:
            return
        with suppress(LoadRefused, SignatureMismatch, ReferenceFailed):
            declared = self._declaration(open_deployment)
            calibration = self._calibration(declared.signature)
            comparator = calibration.comparator
            precision = comparator.tolerances.precision
            if declared.stage_boundaries and not precision.quantised:
                typical = calibration.plan.together
                reference_boundaries(run.reference, precision, declared.stage_boundaries, typical)
            edited = ExampleProbes(run, calibration).edit_plan.requests()
            for inputs in chain(calibration.plan.requests(), edited):
                comparator.accepts(inputs)
            with progress.counting(
                "Running the reference", len(run.examples), "examples"
            ) as advance:
                for chunk in chunks_of(run.examples):
                    for batch in batches_of(comparator.codec, chunk):
                        comparator.expect(batch.inputs)
                    advance(len(chunk))
        run.reference.source.release(None)

    def run_probes_ahead(self, signature: Signature) -> None:
        """Have the reference answer the probes that a right export of that signature will get."""
        run = self.run
        interface = Interface.of(run, signature)
        reference = bound_reference(run, interface.task, interface.binding, interface.codec)
        modules = run.reference.source.inspect_modules()
        weights = modules.weights() if modules else ()
        tables = {len(each.values) for each in weights if each.is_table}
        # This process has fewer threads, so the cost that it measures must not be kept.
        plan = plan_for(
            replace(run, reference=run.reference.uncached), interface, reference, tables
        )
        meter = reference.meter(run.standard.precision(), False)
        for inputs in [*plan.calibration, first_batch(run, interface.codec)]:
            attempt(partial(meter.measure, inputs, draws=1))
        run.reference.source.release("fp32")
        for inputs in plan.requests():
            attempt(partial(reference.sliced.run, inputs))

    def predict_in_process(self, examples: Sequence[Example]) -> list[Prediction]:
        codec = self._task.own_codec(self.run.examples)
        outputs = [port.name for port in self._task.outputs]
        runner = model_runner(self.run.reference.uncached, outputs)
        return [predict_alone(codec, runner, example)[0] for example in examples]

    def connect(self, deployment: Deployment) -> TensorConnection:
        connection = deployment.connect_tensors(self.run.most_sequences, self._task.purpose)
        if self.run.model_reference:
            require_readable(connection)
        return self.run.with_codec(connection) if self.run.with_codec else connection

    def client_for(self, connection: TensorConnection) -> TensorClient:
        return open_client(self.run, connection)

    def open_session(self, deployment: Deployment, client: TensorClient) -> TensorSession:
        run = self.run
        calibration = self._calibration(client.signature, client.interface)
        mixes_rows = run.model_reference and not calibration.comparator.exact_merged
        if mixes_rows and self._batching_was_guessed(client.connection):
            raise SignatureMismatch(
                "the reference mixes its first axis, which is served as the batch", "config"
            )
        return TensorSession(run, deployment, client, calibration)

    def checks(self, session: TensorSession) -> list[Check]:
        plan = session.plan
        concurrency = checks.ConcurrencyCheck(session)
        edits, exploring = edit_checks(session)
        return [
            *(concurrency if check is plan.concurrency else check for check in plan.checks),
            *edits,
            checks.DequantisedCheck(session),
            checks.StatesCheck(session),
            checks.DataCheck(session),
            RecordedOutputsCheck(session),
            LabelsCheck(session),
            OpaqueLabelsCheck(session),
            checks.QualityCheck(session),
            StagesCheck(session),
            exploring,
        ]

    def last_checks(self, session: TensorSession) -> list[Check]:
        return [RangeCheck(session), checks.DeclarationsCheck(session)]

    def investigate(self, session: TensorSession, log: RequestLog) -> tuple[Diagnosis, SavedCase]:
        diagnosis, rounds = TensorInvestigation(log, session).explain()
        if (
            len(rounds) > _SHORT_PAST
            and (first := log.at_first_failure()).failure is not log.failure
        ):
            explained = TensorInvestigation(first, session).explain()
            if len(explained[1]) < len(rounds):
                log = first
                diagnosis, rounds = explained
        assert log.failure
        inner = session.client.inner_tensors
        recording = TensorRecording.of(log.failure, rounds, session.binding, inner)
        return diagnosis, SavedCase(self.run.name, diagnosis.stage, recording)

    def golden_answer(self, client: TensorClient, example: Example, tie: float) -> golden.Answer:
        prediction, rows = predict_alone(client.codec, client, example)
        # A run with no reference does not look inside an ensemble.
        outputs = client.binding.outputs
        own = (name for name, info in outputs.items() if info.name not in client.inner_tensors)
        sides = {port.name for port in client.binding.output_ports if port.is_side}
        given = (name for name in own if name in rows[0] and name not in sides)
        numeric = (name for name in given if not is_text(rows[0][name]))
        values = {name: np.concatenate([np.ravel(row[name]) for row in rows]) for name in numeric}
        return golden.Answer(example, str(prediction), values)

    def implied_precision(self, client: TensorClient) -> str:
        return client.binding.implied_precision

    def explain_signature(
        self, error: SignatureMismatch, connection: TensorConnection
    ) -> Diagnosis:
        found = refusals.explain_signature(self.run, self._task)
        found = found or super().explain_signature(error, connection)
        if self._batching_was_guessed(connection):
            return replace(found, stage="config", reason=refusals.AUTO_COMPLETION)
        return found

    def _batching_was_guessed(self, connection: TensorConnection) -> bool:
        """Say whether the server batches a model whose own config does not ask for that."""
        files = self.run.files
        return bool(connection.config.batches and files and not files.asks_for_batching())

    def _declaration(self, open_deployment: OpenDeployment) -> Declaration:
        """From the repository if it is complete there. Otherwise only the server can tell."""
        if self.run.files and (declared := self.run.files.declaration()):
            return declared
        with open_deployment() as deployment:
            deployment.load()
            connection = self.connect(deployment)
            return Declaration(connection.signature, connection.config.stage_boundaries)

    def _calibration(self, signature: Signature, interface: Interface | None = None) -> Calibration:
        if signature not in self._calibrations:
            interface = interface or Interface.of(self.run, signature)
            with progress.waiting("Measuring the reference's own rounding", about=self.run.name):
                self._calibrations[signature] = calibrate(self.run, interface)
        return self._calibrations[signature]
