"""Checks that the version which answers is the one that was published."""

from tritonproof.core.check_names import CheckName
from tritonproof.core.results import CheckResult, Diagnosis
from tritonproof.validation.checks import Check, CheckContext


class IntegrityCheck(Check):
    """Holds the version's files to the hashes in its manifest."""

    name = CheckName.INTEGRITY
    needs = ("manifest",)

    def run(self, context: CheckContext) -> CheckResult:
        files = context.run.files
        assert files
        count = len(files.hashes or ())
        if altered := files.altered():
            diagnosis = Diagnosis("export", "The files are not those that were exported.")
            return CheckResult(self.name, "fail", "; ".join(altered), count, diagnosis=diagnosis)
        # An ensemble's own folder may hold nothing but the manifest.
        return CheckResult(self.name, "pass", "every file has its recorded hash", max(count, 1))


class LoadCheck(Check):
    """Checks that the server answers with the repository's current version."""

    name = CheckName.LOAD
    needs = ("deployment",)

    def run(self, context: CheckContext) -> CheckResult:
        assert context.connection
        wanted = context.run.files and context.run.files.version
        served = context.connection.version
        if wanted in (None, served):
            detail = f"version {served} is ready" if served else "it answers"
            return CheckResult(self.name, "pass", detail, 1)
        reason = "The server has not taken up the repository's current version. Reload it."
        problem = f"version {served} is served, not {wanted}"
        return CheckResult(self.name, "fail", problem, 1, diagnosis=Diagnosis("serving", reason))
