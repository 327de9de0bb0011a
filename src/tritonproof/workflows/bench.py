"""`bench`: measure a model under load, and unless told not to, check what it answers there."""

from functools import partial
from typing import Any

from tritonproof.benchmark import gates
from tritonproof.benchmark.under_load import checks_under_load
from tritonproof.benchmark.workload import Workload, workload_for
from tritonproof.errors import InputError, LoadRefused, SignatureMismatch
from tritonproof.reports.building import build_report
from tritonproof.reports.report import BENCHMARK_ONLY, Report
from tritonproof.reports.results import CheckResult, Diagnosis, Json, decide
from tritonproof.serving.launchers import OpenServer, open_server
from tritonproof.spec import Spec
from tritonproof.tasks import load_examples, open_task
from tritonproof.validation.run import Validation
from tritonproof.validation.target import ValidationTarget
from tritonproof.workflows import targets
from tritonproof.workflows.reporting import deliver, reporting_errors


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
    spec: Spec,
    baseline: gates.Baseline | None,
    benchmark_only: bool,
    module: Any,
    server: OpenServer | None,
) -> Report:
    spec, folder = targets.resolve(name, spec, module is not None)
    if length := spec.benchmark.length:
        limits = spec.limits.model_copy(update={"min_length": length, "max_length": length})
        spec = spec.model_copy(update={"limits": limits})
    task = open_task(spec, module) if spec.model or module is not None else None
    if task is None and spec.data.source:
        raise InputError(f"Encoding data for '{name}' needs its tokenizer. Add --reference MODEL.")
    workload = workload_for(name, spec, task, load_examples(task, spec) if task else (), baseline)
    start_server = server or (lambda: open_server(spec, spec.repository.absolute()))
    if task is None or benchmark_only:
        return deliver(_measure_only(workload, start_server), spec)
    # The reference runs beside the server here, which poptorch cannot do on the same IPUs.
    runtime = spec.reference_runtime.replace("poptorch", "torch")
    beside = {"golden_only": False, "reference_first": False, "reference_runtime": runtime}
    target = ValidationTarget(name, spec.model_copy(update=beside), task, workload.examples, folder)
    outcome = Validation(target, partial(checks_under_load, workload)).run(start_server)
    return deliver(outcome.report, spec, outcome.case)


def _measure_only(workload: Workload, start_server: OpenServer) -> Report:
    made_up = ("Inputs were made up from the signature. For real ones, add --reference.",)
    unchecked = CheckResult(
        "under-load",
        "skipped",
        BENCHMARK_ONLY if workload.task else "no reference is known",
        headline="measured only; no output was compared",
        notes=() if workload.task else made_up,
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
