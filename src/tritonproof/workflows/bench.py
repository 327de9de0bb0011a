"""Run `bench`, which measures a model under load and by default checks what it answers there."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from tritonproof.benchmark import gates
from tritonproof.benchmark.alternation import with_speed_check
from tritonproof.benchmark.under_load import checks_under_load
from tritonproof.benchmark.workload import Workload, workload_for
from tritonproof.errors import InputError, LoadRefused, SignatureMismatch
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.models.black_boxes.base import NoReference
from tritonproof.reports.building import build_report
from tritonproof.reports.report import BENCHMARK_ONLY, Report
from tritonproof.reports.results import CheckResult, Diagnosis, Json, decide
from tritonproof.serving.launchers import OpenServer
from tritonproof.spec import Spec
from tritonproof.tasks import load_examples
from tritonproof.tasks.base import Task
from tritonproof.tasks.signature.made_up import MadeUpRequest
from tritonproof.validation.run import Outcome, Validation
from tritonproof.validation.target import ValidationTarget
from tritonproof.workflows import replicas, targets
from tritonproof.workflows.export_keys import unapplied_keys
from tritonproof.workflows.reporting import deliver, reporting_errors

_MADE_UP = (
    "Inputs were made up from the signature, and a model may refuse those. For real ones, give "
    "recorded requests as --data, or add --reference."
)


def run_bench(
    name: str,
    spec: Spec,
    benchmark_only: bool,
    module: Any = None,
    server: OpenServer | None = None,
) -> Report:
    """Measure the named model, and write its reports.

    `module` is a reference that the caller has loaded. `server` replaces the spec's own.
    """
    path = spec.benchmark.baseline
    if path and spec.report_dir and spec.report_dir in (path, path.parent):
        raise InputError("This run would overwrite its own baseline. Choose another --report-dir.")
    with reporting_errors(name, spec.report_dir):
        baseline = gates.read_baseline(path) if path else None
        return _bench(name, spec, baseline, benchmark_only, module, server)


def _bench(
    name: str,
    given: Spec,
    baseline: gates.Baseline | None,
    benchmark_only: bool,
    module: Any,
    server: OpenServer | None,
) -> Report:
    spec, folder = targets.resolve(name, given, module)
    unapplied = unapplied_keys(name, given, folder)
    # The figures would be taken for those of the model that the spec describes.
    if wrong := next((each for each in unapplied if each.contradicted), None):
        raise given.mistake(wrong.key, str(wrong))
    if length := spec.benchmark.length:
        limits = spec.limits.model_copy(update={"min_length": length, "max_length": length})
        spec = spec.model_copy(update={"limits": limits})
    if spec.compare_speed and benchmark_only:
        raise spec.mistake("compare_speed", "--benchmark-only measures one side. Leave one out.")
    # Recorded requests need no reference to be sent, only to be checked.
    has_task = spec.model or module is not None or spec.data.source or spec.compare_speed
    with targets.opened_task(name, spec, module) if has_task else nullcontext() as task:
        outcome = _run(name, spec, task, folder, baseline, benchmark_only, server)
    notes = [*outcome.report.notes, *map(str, unapplied)]
    return deliver(replace(outcome.report, notes=notes), spec, outcome.case)


def _run(
    name: str,
    spec: Spec,
    task: Task | None,
    folder: ModelFolder | None,
    baseline: gates.Baseline | None,
    benchmark_only: bool,
    server: OpenServer | None,
) -> Outcome:
    workload = workload_for(name, spec, task, load_examples(task, spec) if task else (), baseline)
    start_server = replicas.server_opener(name, spec, server)
    if benchmark_only or not (_has_reference(task) or spec.compare_speed):
        return Outcome(_measure_only(workload, start_server), None, {})
    return _measure_and_compare(workload, folder, start_server)


def _has_reference(task: Task | None) -> bool:
    return task is not None and not isinstance(task.black_box, NoReference)


def _measure_and_compare(
    workload: Workload, folder: ModelFolder | None, start_server: OpenServer
) -> Outcome:
    spec = workload.spec
    # The reference runs beside the server here, which poptorch cannot do on the same IPUs.
    runtime = spec.reference_runtime.replace("poptorch", "torch")
    beside = {"golden_only": False, "reference_first": False, "reference_runtime": runtime}
    spec = spec.model_copy(update=beside)
    target = ValidationTarget(
        workload.name, spec, workload.task, workload.examples, folder, looks_inside=False
    )
    validation = Validation(target, partial(checks_under_load, workload))
    return with_speed_check(validation).run(start_server)


def _measure_only(workload: Workload, start_server: OpenServer) -> Report:
    is_made_up = not workload.examples or isinstance(workload.examples[0], MadeUpRequest)
    unchecked = CheckResult(
        "under-load",
        "skipped",
        BENCHMARK_ONLY if _has_reference(workload.task) else "no reference is known",
        headline="measured only; no output was compared",
        notes=(_MADE_UP,) if is_made_up else (),
    )
    results = [unchecked]
    described: Json = {}
    version = None
    with start_server() as server:
        try:
            server.load(workload.name, workload.spec.model_version)
            deployment = workload.connect(server)
            described = dict(deployment.description)
            version = deployment.version
            results += workload.measure(deployment, workload.requests(deployment))
        except (LoadRefused, SignatureMismatch) as error:
            diagnosis = Diagnosis("unknown", "Run `tritonproof validate` for a diagnosis.")
            results.append(CheckResult("load", "fail", str(error), 1, diagnosis=diagnosis))
        if decide(results) == "fail" and server.managed:
            described["log"] = server.log_tail()
    return build_report(
        workload.name,
        results,
        measuring_only=True,
        notes=server.notes,
        version=version,
        server=described,
        seed=workload.spec.seed,
    )
