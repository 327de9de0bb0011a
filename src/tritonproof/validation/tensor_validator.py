"""One validation of a model that takes and gives tensors."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version as library_version

import numpy as np

from tritonproof import progress
from tritonproof.errors import InputError, LoadRefused, RequestFailed, SignatureMismatch
from tritonproof.model_repository import config as configs
from tritonproof.reports.report import Json
from tritonproof.runners.binding import Binding, BoundRunner, bind
from tritonproof.serving.launchers import OpenServer
from tritonproof.serving.server import Server
from tritonproof.tasks.base import Codec, Example, Prediction, TensorTask
from tritonproof.tensors import Arrays, Signature, is_text
from tritonproof.triton.model import TritonModel, signature_of
from tritonproof.validation import golden, stages
from tritonproof.validation.artifact import Artifact, find_artifact
from tritonproof.validation.data_pass import predict_alone
from tritonproof.validation.diagnosis import refusals
from tritonproof.validation.diagnosis.diagnose import Diagnosis, Investigation
from tritonproof.validation.exchange import ServedModel
from tritonproof.validation.exercise import Exercise, probes_and_data
from tritonproof.validation.judge import Judge, OracleFailed
from tritonproof.validation.reference import Reference
from tritonproof.validation.saved_case import SavedCase
from tritonproof.validation.setup import Setup, set_up
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.trial import Trial
from tritonproof.validation.validator import Validator

_MAX_OBSERVATIONS = 1500


class TensorValidator(Validator):
    def __init__(
        self, subject: ValidationTarget, reference: Reference, exercise: Exercise = probes_and_data
    ) -> None:
        super().__init__(subject, reference)
        assert isinstance(subject.task, TensorTask)
        self._task = subject.task
        self._exercise = exercise
        self._setup: Setup | None = None

    def run_reference_first(self, start_server: OpenServer) -> None:
        with suppress(LoadRefused, SignatureMismatch, OracleFailed):
            config = self._config_ahead(start_server)
            setup = self._set_up(signature_of(config))
            if stages.boundaries_of(config) and setup.precision != "int8":
                stages.Stages(config, self._reference, setup.judge).expect(setup.plan.together)
            setup.run_reference_ahead(self._subject.examples)
        self._reference.release()

    def predict_in_process(self, examples: Sequence[Example]) -> list[Prediction]:
        codec, runner = self._task.own_codec(), self._reference.uncached()
        return [predict_alone(codec, runner, example)[0] for example in examples]

    def _config_ahead(self, start_server: OpenServer) -> configs.Config:
        """From the repository if it is complete there. Otherwise only the server can tell."""
        subject = self._subject
        if subject.folder and not subject.spec.url:
            manifest = subject.folder.manifest(subject.spec.model_version)
            config = configs.parse(manifest.config) if manifest else subject.folder.config()
            if config.get("input") and config.get("output"):
                return config
        with start_server() as server:
            server.load(subject.name, subject.spec.model_version)
            return TritonModel(server.client, subject.name, subject.spec.model_version).config

    def _load(self, server: Server) -> None:
        model = TritonModel(server.client, self._subject.name, self._subject.spec.model_version)
        if model.config.get("model_transaction_policy", {}).get("decoupled"):
            raise InputError(f"'{model.name}' streams its responses, which this task cannot read.")
        if "sequence_batching" in model.config:
            raise InputError(f"'{model.name}' takes sequences, which this task cannot send.")
        self.report.server, self.report.version = server.describe(model), model.version
        self._model = model

    def _set_up(self, signature: Signature) -> Setup:
        if self._setup is None or self._setup.signature != signature:
            subject = self._subject
            self._setup = set_up(
                signature, subject.spec, self._task, subject.examples, self._reference
            )
        return self._setup

    def _compare(self, server: Server) -> None:
        subject, report, model = self._subject, self.report, self._model
        setup = self._set_up(model.signature)
        tensors = [*setup.binding.inputs.values(), *setup.binding.outputs.values()]
        self._record("signature", "pass", ", ".join(f"{t.name} {t.datatype}" for t in tensors))
        report.checks.append(setup.reference_check)
        report.notes += setup.binding.notes
        report.precision = setup.precision

        served, lossy = ServedModel(model, setup.binding), setup.precision == "int8"
        trial = Trial(served, self._lossy_judge(setup, server, served) if lossy else setup.judge)
        scores = self._exercise(subject, setup, trial, report)
        report.tolerances, report.observations = trial.tolerance_table(), _thinned(trial)
        self.predictions = scores.served if scores else ()
        if scores and lossy:
            quality = scores.quality_check(subject.spec.margin)
            report.summary = quality["detail"]
            reason = "The int8 model has lost more quality than the margin allows."
            self.add_quality(quality, reason, "export" if self._whole else "unknown")
        wrong_stage = self._check_stages(setup, setup.plan.together)
        if trial.failure:
            self._investigate(trial, setup, server, wrong_stage)
        elif wrong_stage:
            diagnosis = Diagnosis("export", "The outputs are within tolerance; a boundary is not.")
            self._diagnosed(wrong_stage.ruling.describe(), diagnosis.in_stage(wrong_stage))

    def _lossy_judge(self, setup: Setup, server: Server, served: ServedModel) -> Judge:
        """int8 is far from the reference by design, so serving is proved against the file."""
        if self._artifact:
            self._expecting, oracle = "export", setup.judge.codec.adapt(self._artifact[1])
            # One flipped rounding grows through the layers, so only the same runtime on the
            # same batch repeats itself.
            same = bool(self._whole) and server.onnxruntime == library_version("onnxruntime")
            how = "each row need only be nearest to what its file gives in process"
        else:
            self._expecting, oracle, same = "unknown", served, server.managed
            how = "with no file at hand, the server is only compared with itself"
        if not (self._whole and same):
            self.report.notes.append(f"int8 serving is not proved tightly: {how}.")
        return replace(setup.judge, oracle=oracle, tight_alone=same, tight_merged=False)

    @cached_property
    def _artifact(self) -> tuple[Artifact, BoundRunner] | None:
        subject = self._subject
        return find_artifact(subject.folder, self.report.version, self._task, subject.spec.name_map)

    @property
    def _whole(self) -> BoundRunner | None:
        return self._artifact[1] if self._artifact and self._artifact[0].whole else None

    def _investigate(
        self, trial: Trial, setup: Setup, server: Server, wrong_stage: stages.StageRuling | None
    ) -> None:
        assert trial.failure
        progress.log.info("Finding where it broke")
        subject = self._subject
        diagnosis = Investigation(
            trial.failure,
            trial,
            self._task,
            self._reference,
            subject.spec.name_map,
            setup.precision,
            self._artifact,
            reset=lambda: server.reset(subject.name),
            merged=any(check.get("merged") for check in self.report.checks),
            typical=setup.plan.together,
        ).diagnose()
        if setup.precision == "fp32" and self.report.server["tf32"] != "off":
            hint = "The server may be using TF32. If that is meant, pass --precision tf32."
            diagnosis = replace(diagnosis, hints=(*diagnosis.hints, hint))
        if wrong_stage := wrong_stage or self._check_stages(setup, diagnosis.rounds[-1][0]):
            diagnosis = diagnosis.in_stage(wrong_stage)
        self._diagnosed(trial.total.failure_summary(), diagnosis)
        self.case = SavedCase.of(trial, diagnosis.rounds, diagnosis.stage)

    def _check_stages(self, setup: Setup, inputs: Arrays) -> stages.StageRuling | None:
        """The first wrong one, in a pipeline of ours."""
        config = self._model.config
        if not stages.boundaries_of(config):
            return None
        if setup.precision == "int8":
            self._record("stages", "skipped", "int8 is far from the reference by design")
            return None
        try:
            rulings = stages.Stages(config, self._reference, setup.judge).rule(self._model, inputs)
        except (InputError, RequestFailed) as error:
            self._record("stages", "skipped", f"the stages cannot be compared: {error}")
            return None
        wrong, checks = stages.first_wrong(rulings), self.report.checks
        if wrong or all(check["name"] != "stages" for check in checks):
            checks[:] = [*(c for c in checks if c["name"] != "stages"), stages.stage_check(rulings)]
        return wrong

    def _explain_signature(self, error: SignatureMismatch) -> Diagnosis:
        subject = self._subject
        return refusals.explain_signature(
            subject.folder, subject.version, self._task, subject.spec.name_map
        ) or super()._explain_signature(error)

    @cached_property
    def _spoken(self) -> tuple[Codec, Binding]:
        signature, name_map = self._model.signature, self._subject.spec.name_map
        binding = bind(*self._task.ports(signature, name_map), signature, name_map)
        return self._task.codec(binding), binding

    def _golden_entry(self, example: Example) -> golden.Entry:
        codec, binding = self._spoken
        prediction, rows = predict_alone(codec, ServedModel(self._model, binding), example)
        numeric = (name for name, array in rows[0].items() if not is_text(array))
        values = {name: np.concatenate([np.ravel(row[name]) for row in rows]) for name in numeric}
        return golden.Entry.of(example, prediction, values)


def _thinned(trial: Trial) -> list[Json]:
    """Every probe, and an even share of a long data pass."""
    stride = len(trial.observations) // _MAX_OBSERVATIONS + 1
    return [
        {
            "check": seen.check,
            "rows": seen.traits.rows,
            "length": seen.traits.length,
            "ratio": float(f"{seen.ratio:.3g}"),
            "passed": seen.passed,
        }
        for number, seen in enumerate(trial.observations)
        if seen.check != "data" or number % stride == 0
    ]
