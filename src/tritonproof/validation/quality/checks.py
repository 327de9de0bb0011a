"""Check the quality of a model whose outputs may rightly differ from the reference's."""

from dataclasses import dataclass, replace

from tritonproof.reports.results import CheckResult, Diagnosis
from tritonproof.validation.checks import Check, CheckContext


@dataclass
class QualityCheck(Check):
    """This check judges the served task metric as a share of the reference's."""

    # What it means if too much quality was lost.
    diagnosis: Diagnosis
    name: str = "quality"

    def run(self, context: CheckContext) -> CheckResult:
        result = context.scores.quality_check(context.spec.margin)
        return replace(result, headline=result.detail, diagnosis=self.diagnosis)
