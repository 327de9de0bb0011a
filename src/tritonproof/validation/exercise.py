"""What is sent to a model once it is bound and its tolerances are known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tritonproof.model_repository.layout import ModelFolder
from tritonproof.reports.report import Report
from tritonproof.reports.wording import counted
from tritonproof.spec import Spec
from tritonproof.tasks.base import Example, Task
from tritonproof.validation.data_pass import run_data
from tritonproof.validation.probing import run_probes
from tritonproof.validation.quality import Scores
from tritonproof.validation.setup import Setup
from tritonproof.validation.trial import Trial


@dataclass(frozen=True)
class Subject:
    """What is validated, and against what."""

    name: str
    spec: Spec
    task: Task
    examples: Sequence[Example]
    # None for a server whose repository is not at hand.
    folder: ModelFolder | None

    @property
    def version(self) -> int | None:
        """The version that should answer."""
        return self.spec.model_version or (self.folder and self.folder.current_version()) or None


# Sends requests through the trial, and adds its checks and a summary to the report.
Exercise = Callable[[Subject, Setup, Trial, Report], None]


def probes_and_data(subject: Subject, setup: Setup, trial: Trial, report: Report) -> None:
    examples = subject.examples
    report.checks += run_probes(setup.plan.checks, trial, report.notes)
    probes = trial.total.requests
    result, predictions = run_data(examples, trial, setup.judge.oracle, setup.load.in_flight)
    scores = Scores(subject.task, examples, predictions)
    report.checks.append(result | {"agreement": 100 * sum(scores.agreement) / len(examples)})
    report.examples = len(examples)
    report.metrics, report.differences = scores.metrics(), scores.differences()
    if 0 < len(scores.labelled) < len(examples):
        report.notes.append(f"Metrics cover the {len(scores.labelled)} labelled examples.")
    report.summary = f"{counted(len(examples), 'example')} and {probes} probes match the reference"
    if setup.precision == "int8":
        report.quality = scores.quality_check(subject.spec.margin)
        report.checks.append(report.quality)
        report.summary = report.quality["detail"]
