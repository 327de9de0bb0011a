"""One validation, from a loaded model to a report."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version as library_version

from tritonproof import progress
from tritonproof.errors import InputError, LoadRefused, SignatureMismatch
from tritonproof.model_repository.manifest import altered_files
from tritonproof.reports.report import Json, Report, check_result
from tritonproof.runners.binding import BoundRunner
from tritonproof.runners.triton.model import TritonModel
from tritonproof.serving.server import Server
from tritonproof.tensors import Signature
from tritonproof.validation.artifact import Artifact, find_artifact
from tritonproof.validation.diagnosis import refusals
from tritonproof.validation.diagnosis.diagnose import Diagnosis, Investigation
from tritonproof.validation.exchange import ServedModel
from tritonproof.validation.exercise import Exercise, Subject, probes_and_data
from tritonproof.validation.judge import Judge, OracleFailed
from tritonproof.validation.reference import Reference
from tritonproof.validation.saved_case import SavedCase
from tritonproof.validation.setup import Setup, set_up
from tritonproof.validation.trial import Trial

_MAX_OBSERVATIONS = 1500


class Validator:
    """For one run. Afterwards, `case` holds the failing case if there is one."""

    def __init__(self, subject: Subject, reference: Reference) -> None:
        self._subject = subject
        self._reference = reference
        self._setup: Setup | None = None
        self._expecting = "reference"
        self.case: SavedCase | None = None
        self.report = Report(
            subject.name,
            "error",
            "",
            subject.version,
            limits=subject.spec.limits.model_dump(mode="json", exclude_defaults=True),
            reference=reference.describe(),
            seed=subject.spec.seed,
        )

    def run_reference_first(self, signature: Signature) -> None:
        """Leave the accelerator empty for the server. Failures will show again in `run`."""
        with suppress(SignatureMismatch, OracleFailed):
            self._set_up(signature).run_reference_ahead(self._subject.examples)
        self._reference.release()

    def run(self, server: Server, exercise: Exercise = probes_and_data) -> Report:
        subject, report = self._subject, self.report
        self._check_integrity()
        try:
            self._compare(server, self._load(server), exercise)
        except LoadRefused as error:
            assert subject.folder
            diagnosis = refusals.explain_load(subject.folder, subject.version)
            self._fail("load", f"Triton refused to load it: {error}", diagnosis)
        except SignatureMismatch as error:
            diagnosis = refusals.explain_signature(
                error, subject.folder, subject.version, subject.task, subject.spec.name_map
            )
            self._fail("signature", str(error), diagnosis)
        except OracleFailed as error:
            self._fail_oracle(error)
        report.notes[:0] = [*subject.task.checkpoint.warnings, *server.notes]
        self._conclude()
        if report.verdict == "fail" and server.managed:
            report.server["log"] = server.log_tail()
        return report

    def _check_integrity(self) -> None:
        folder, version = self._subject.folder, self._subject.version
        manifest = folder.manifest(version) if folder else None
        if not (folder and manifest and version):
            self._record("integrity", "skipped", "there is no manifest to hold the files to")
        elif altered := altered_files(folder.version_path(version), manifest):
            diagnosis = Diagnosis("export", "The files are not those that were exported.")
            self._fail("integrity", "; ".join(altered), diagnosis)
        else:
            self._record("integrity", "pass", "every file has the hash in the manifest")

    def _load(self, server: Server) -> TritonModel:
        subject = self._subject
        server.load(subject.name, subject.spec.model_version)
        model = TritonModel(server.client, subject.name, subject.spec.model_version)
        if model.config.get("model_transaction_policy", {}).get("decoupled"):
            raise InputError(f"'{model.name}' streams its responses, which this task cannot read.")
        if "sequence_batching" in model.config:
            raise InputError(f"'{model.name}' takes sequences, which this task cannot send.")
        self.report.server, self.report.version = server.describe(model), model.version
        if subject.version not in (None, model.version):
            reason = "The server has not taken up the repository's current version. Reload it."
            problem = f"version {model.version} is served, not {subject.version}"
            self._fail("load", problem, Diagnosis("serving", reason))
        else:
            self._record("load", "pass", f"version {model.version} is ready")
        return model

    def _set_up(self, signature: Signature) -> Setup:
        if self._setup is None or self._setup.signature != signature:
            subject = self._subject
            self._setup = set_up(
                signature, subject.spec, subject.task, subject.examples, self._reference
            )
        return self._setup

    def _compare(self, server: Server, model: TritonModel, exercise: Exercise) -> None:
        subject, report = self._subject, self.report
        setup = self._set_up(model.signature)
        tensors = [*setup.binding.inputs.values(), *setup.binding.outputs.values()]
        self._record("signature", "pass", ", ".join(f"{t.name} {t.datatype}" for t in tensors))
        report.checks.append(setup.reference_check)
        report.notes += setup.binding.notes
        report.precision = setup.precision

        served, lossy = ServedModel(model, setup.binding), setup.precision == "int8"
        trial = Trial(served, self._lossy_judge(setup, server, served) if lossy else setup.judge)
        exercise(subject, setup, trial, report)
        report.tolerances, report.observations = trial.tolerance_table(), _thinned(trial)
        if report.quality and report.quality["status"] == "fail":
            reason = "The int8 model has lost more quality than the margin allows."
            stage = "export" if self._whole else "unknown"
            self._diagnosed(report.summary, Diagnosis(stage, reason))
        if trial.failure:
            self._investigate(trial, setup, server)

    def _lossy_judge(self, setup: Setup, server: Server, served: ServedModel) -> Judge:
        """int8 is far from the reference by design, so serving is proved against the file."""
        if self._artifact:
            self._expecting, oracle = "export", setup.judge.form.adapt(self._artifact[1])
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
        return find_artifact(
            subject.folder, self.report.version, subject.task, subject.spec.name_map
        )

    @property
    def _whole(self) -> BoundRunner | None:
        return self._artifact[1] if self._artifact and self._artifact[0].whole else None

    def _investigate(self, trial: Trial, setup: Setup, server: Server) -> None:
        assert trial.failure
        progress.log.info("Finding where it broke")
        subject = self._subject
        diagnosis = Investigation(
            trial.failure,
            trial,
            subject.task,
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
        self._diagnosed(trial.total.failure_summary(), diagnosis)
        self.case = SavedCase.of(trial, diagnosis.rounds, diagnosis.stage)

    def _fail_oracle(self, error: OracleFailed) -> None:
        if self._expecting == "reference":
            reason = (
                "Nothing can be proved against it. Check its weights, and that it is in eval()."
            )
            self._fail(
                "reference", f"the reference is unsound: {error}", Diagnosis("reference", reason)
            )
        else:
            reason = "It does so with no reference involved."
            self._fail(
                "artifact", f"the int8 model fails: {error}", Diagnosis(self._expecting, reason)
            )

    def _record(self, name: str, status: str, detail: str) -> None:
        self.report.checks[:] = [check for check in self.report.checks if check["name"] != name]
        self.report.checks.append(check_result(name, status, detail))

    def _fail(self, check: str, problem: str, diagnosis: Diagnosis) -> None:
        self._record(check, "fail", problem)
        self._diagnosed(problem, diagnosis)

    def _diagnosed(self, summary: str, diagnosis: Diagnosis) -> None:
        """A later finding is the more telling one. The earlier stays as a hint."""
        if earlier := self.report.diagnosis:
            diagnosis = replace(diagnosis, hints=(*diagnosis.hints, f"Also: {earlier['problem']}."))
        self.report.diagnosis = diagnosis.to_dict() | {"problem": summary}

    def _conclude(self) -> None:
        report = self.report
        statuses = {check["status"] for check in report.checks}
        if report.diagnosis:
            report.summary = report.diagnosis["problem"]
        if "fail" in statuses:
            report.verdict = "fail"
        else:
            settled = report.examples and "inconclusive" not in statuses
            report.verdict = "pass" if settled else "inconclusive"
        if not report.examples:
            self._record("data", "skipped", "an earlier check failed")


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
