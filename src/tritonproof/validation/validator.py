"""What every validation does, whatever the kind of task: load, conclude, and keep a report."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from tritonproof.errors import LoadRefused, RequestFailed, SignatureMismatch
from tritonproof.model_repository.manifest import altered_files
from tritonproof.reports.report import Json, Report, check_result
from tritonproof.serving.launchers import OpenServer
from tritonproof.serving.server import Server
from tritonproof.tasks.base import Example, Prediction
from tritonproof.validation import golden
from tritonproof.validation.diagnosis import refusals
from tritonproof.validation.diagnosis.diagnose import Diagnosis
from tritonproof.validation.judge import OracleFailed
from tritonproof.validation.reference import Reference
from tritonproof.validation.saved_case import SavedCase
from tritonproof.validation.target import ValidationTarget


class Validator(ABC):
    """For one run. Afterwards, `case` holds the failing case if there is one."""

    def __init__(self, subject: ValidationTarget, reference: Reference) -> None:
        self._subject = subject
        self._reference = reference
        self._expecting = "reference"
        self.case: SavedCase | None = None
        # For each example, once the data has been through the server.
        self.predictions: Sequence[Prediction | None] = ()
        spec = subject.spec
        self.report = Report(
            subject.name,
            "error",
            "",
            subject.version,
            limits=spec.limits.model_dump(mode="json", exclude_defaults=True),
            reference={} if spec.golden_only else reference.describe(),
            seed=spec.seed,
        )
        self._golden = golden.read(spec) if spec.golden and not spec.update_golden else None
        self._unrecorded: list[golden.Entry] = []
        # More for the report folder, by file name.
        self.files: dict[str, str] = {}

    @classmethod
    def preflight(cls, subject: ValidationTarget) -> None:
        """Refuses what should not cost an export or a server."""
        spec = subject.spec
        if spec.golden and not spec.update_golden:
            golden.require_same_data(golden.read(spec), spec, subject.examples)

    @abstractmethod
    def run_reference_first(self, start_server: OpenServer) -> None:
        """Leave the accelerator empty for the server. Failures will show again in `run`."""

    @abstractmethod
    def predict_in_process(self, examples: Sequence[Example]) -> list[Prediction]:
        """With the reference alone, and no cache."""

    @abstractmethod
    def _load(self, server: Server) -> None: ...

    @abstractmethod
    def _compare(self, server: Server) -> None: ...

    @abstractmethod
    def _golden_entry(self, example: Example) -> golden.Entry: ...

    def run(self, server: Server) -> Report:
        subject, report = self._subject, self.report
        self._check_integrity()
        try:
            server.load(subject.name, subject.spec.model_version)
            self._load(server)
            self._check_version()
            if not subject.spec.golden_only:
                self._compare(server)
            if subject.spec.golden:
                self._hold_to_golden()
        except LoadRefused as error:
            assert subject.folder
            diagnosis = refusals.explain_load(subject.folder, subject.version)
            self._fail("load", f"Triton refused to load it: {error}", diagnosis)
        except SignatureMismatch as error:
            self._fail("signature", str(error), self._explain_signature(error))
        except OracleFailed as error:
            self._fail_oracle(error)
        report.notes[:0] = [*subject.task.checkpoint.warnings, *server.notes]
        self.conclude()
        if report.verdict == "fail" and server.managed:
            report.server["log"] = server.log_tail()
        return report

    def record_golden(self) -> None:
        """Once the verdict is final."""
        subject, report = self._subject, self.report
        accepted = report.verdict == "inconclusive" and subject.spec.accept_inconclusive
        if self._unrecorded and (report.verdict == "pass" or accepted):
            golden.write(
                subject.spec, subject.task.name, subject.examples, self._unrecorded, report
            )
            detail = (
                f"{len(self._unrecorded)} examples were recorded in {golden.path_of(subject.spec)}"
            )
            self._record("golden", "pass", detail)
            report.notes.append(f"{detail}.")

    def _explain_signature(self, error: SignatureMismatch) -> Diagnosis:
        return Diagnosis(error.stage, "That is the signature that the server reports.")

    def _check_version(self) -> None:
        wanted, served = self._subject.version, self.report.version
        if wanted not in (None, served):
            reason = "The server has not taken up the repository's current version. Reload it."
            problem = f"version {served} is served, not {wanted}"
            self._fail("load", problem, Diagnosis("serving", reason))
        else:
            self._record("load", "pass", f"version {served} is ready" if served else "it answers")

    def _hold_to_golden(self) -> None:
        subject, report = self._subject, self.report
        examples = subject.examples[: golden.MAX_EXAMPLES]
        if self._golden is None:
            self._record("golden", "skipped", "only a model that passes is recorded")
        if self._golden is None and report.diagnosis:
            return
        try:
            entries = [self._golden_entry(example) for example in examples]
        except RequestFailed as error:
            problem = f"a request for the golden file failed ({error})"
            self._fail("golden", problem, Diagnosis("unknown", "The model gave no answer."))
            return
        if self._golden is None:
            self._unrecorded = entries
            return
        result = golden.check(self._golden, entries)
        report.checks.append(result)
        if subject.spec.golden_only:
            report.examples, report.summary = len(examples), result["detail"]
            report.precision = self._golden.precision
            report.notes.append("No reference was loaded, and no probes were sent.")
        if result["status"] == "fail" and not report.diagnosis:
            reason = "If the change is meant, record it with --update-golden."
            self._diagnosed(
                result["detail"], Diagnosis("unknown", reason, hints=tuple(result["diff"]))
            )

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

    def add_quality(self, result: Json, reason: str, stage: str) -> None:
        """A check that may be inconclusive. Unless it passed, it is the headline."""
        report = self.report
        report.checks.append(result)
        if report.quality is None or report.quality["status"] == "pass":
            report.quality = result
        if result["status"] == "fail":
            self._diagnosed(result["detail"], Diagnosis(stage, reason))
        elif result["status"] == "inconclusive":
            report.summary = result["detail"]

    def conclude(self) -> None:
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
