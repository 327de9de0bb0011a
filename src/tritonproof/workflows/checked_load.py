"""A benchmark whose responses are held to the reference, by the validator's own standard."""

from functools import partial

from tritonproof.benchmark.level import Measurement
from tritonproof.benchmark.workload import Workload
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.reports.report import Report
from tritonproof.serving.launchers import OpenServer
from tritonproof.tasks.base import Task, TensorTask
from tritonproof.validation.probing import run_probes
from tritonproof.validation.reference import Reference, open_reference
from tritonproof.validation.setup import Setup
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.tensor_validator import TensorValidator
from tritonproof.validation.trial import Tally, Trial
from tritonproof.validation.validator import Validator
from tritonproof.workflows.streaming_load import StreamingValidator

# Sampled responses are judged in groups, as if each group had been in flight together.
_GROUP = 16


def measure_and_check(
    name: str,
    folder: ModelFolder | None,
    task: Task,
    workload: Workload,
    start_server: OpenServer,
) -> Validator:
    # Other checks of the spec are for `validate`, and IPUs cannot serve both sides at once.
    spec = workload.spec.model_copy(
        update={"golden": None, "golden_only": False, "reference_runtime": "torch"}
    )
    validator: Validator
    with open_reference(task, spec) as reference, start_server() as server:
        subject = ValidationTarget(name, spec, task, workload.examples, folder)
        if isinstance(task, TensorTask):
            validator = TensorValidator(
                subject, reference, partial(_under_load, workload, reference)
            )
        else:
            validator = StreamingValidator(subject, reference, workload)
        validator.run(server)
    return validator


def _under_load(
    workload: Workload,
    reference: Reference,
    _: ValidationTarget,
    setup: Setup,
    trial: Trial,
    report: Report,
) -> None:
    judge, at_rest, loaded = trial.judge, Tally(), Tally()
    drawn = workload.draw(judge.codec)
    expected = {size: [judge.expect(inputs) for inputs in each] for size, each in drawn.items()}
    for size, each in drawn.items():
        for inputs, wanted in zip(each, expected[size], strict=True):
            trial.send("at-rest", at_rest, [inputs], [wanted], asynchronous=False)
    report.checks.append(at_rest.result("at-rest", "the benchmark's requests, one at a time"))
    # Real requests differ in length and are seldom merged, so merging needs probes of its own.
    bursts = [check for check in setup.plan.checks if check.name == "concurrency"]
    report.checks += run_probes(bursts, trial, report.notes)
    reference.release()
    covered = 0

    def inspect(size: int, measurement: Measurement) -> None:
        nonlocal covered
        covered += measurement.covered
        for start in range(0, len(measurement.samples), _GROUP):
            group = measurement.samples[start : start + _GROUP]
            # Alone, a response would be judged as if nothing could have been merged with it.
            group = group * 2 if len(group) == 1 else group
            requests = [drawn[size][payload] for payload, _ in group]
            wanted = [expected[size][payload] for payload, _ in group]
            outcomes = [trial.served.incoming(outcome) for _, outcome in group]
            trial.record("under-load", loaded, requests, judge.rule(requests, wanted, outcomes))

    workload.run(trial.served.model, report, inspect)
    about = f"the distinct responses among {covered:,}" if covered else "no response came"
    report.checks.append(loaded.result("under-load", about))
    rows = sum(size * len(each) for size, each in drawn.items())
    report.examples = min(rows, len(workload.examples))
    against = "the int8 file in process" if setup.precision == "int8" else "the reference"
    report.summary = f"{covered:,} responses under load match {against}"
    report.notes.append("This checks the benchmark's requests only. `validate` checks the model.")
