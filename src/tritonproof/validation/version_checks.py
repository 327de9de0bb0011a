"""Checks that the version which answers is the one that was published."""

from tritonproof.model_repository.manifest import altered_files
from tritonproof.reports.results import CheckResult, Diagnosis
from tritonproof.validation.checks import Check, CheckContext


class IntegrityCheck(Check):
    """Holds the version's files to the hashes in its manifest."""

    name = "integrity"
    needs = ("manifest",)

    def run(self, context: CheckContext) -> CheckResult:
        target = context.target
        assert target.files
        assert target.manifest
        count = len(target.manifest.files)
        if altered := altered_files(target.files, target.manifest):
            diagnosis = Diagnosis("export", "The files are not those that were exported.")
            return CheckResult(self.name, "fail", "; ".join(altered), count, diagnosis=diagnosis)
        # An ensemble's own folder may hold nothing but the manifest.
        return CheckResult(self.name, "pass", "every file has its recorded hash", max(count, 1))


class LoadCheck(Check):
    """Checks that the server answers with the repository's current version."""

    name = "load"
    needs = ("deployment",)

    def run(self, context: CheckContext) -> CheckResult:
        assert context.deployment
        wanted = context.target.version
        served = context.deployment.version
        if wanted in (None, served):
            detail = f"version {served} is ready" if served else "it answers"
            return CheckResult(self.name, "pass", detail, 1)
        reason = "The server has not taken up the repository's current version. Reload it."
        problem = f"version {served} is served, not {wanted}"
        return CheckResult(self.name, "fail", problem, 1, diagnosis=Diagnosis("serving", reason))
