"""What is sent to a model once it is bound and its tolerances are known."""

from collections.abc import Callable

from tritonproof.reports.report import Report
from tritonproof.reports.wording import counted
from tritonproof.validation.data_pass import run_data
from tritonproof.validation.probing import run_probes
from tritonproof.validation.quality import Scores
from tritonproof.validation.setup import Setup
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.trial import Trial

# Sends requests through the trial, and adds its checks and a summary to the report.
Exercise = Callable[[ValidationTarget, Setup, Trial, Report], Scores | None]


def probes_and_data(
    subject: ValidationTarget, setup: Setup, trial: Trial, report: Report
) -> Scores:
    examples = subject.examples
    report.checks += run_probes(setup.plan.checks, trial, report.notes)
    probes = trial.total.requests
    result, predictions = run_data(examples, trial, setup.judge.oracle, setup.load.in_flight)
    scores = Scores(subject.task, examples, predictions.reference, predictions.served)
    scores.add_to(report)
    report.checks.append(result)
    report.summary = f"{counted(len(examples), 'example')} and {probes} probes match the reference"
    return scores
