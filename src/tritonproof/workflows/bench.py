"""`bench`: measure a model under load, and unless told not to, check what it answers there."""

from typing import Any

from tritonproof.benchmark import gates
from tritonproof.benchmark.workload import Workload
from tritonproof.errors import InputError, LoadRefused, SignatureMismatch
from tritonproof.reports.report import BENCHMARK_ONLY, Report, check_result
from tritonproof.serving.launchers import OpenServer, open_server
from tritonproof.spec import Spec
from tritonproof.tasks import load_examples, open_task
from tritonproof.tasks.generation.task import GenerationTask
from tritonproof.triton.model import TritonModel
from tritonproof.workflows import targets
from tritonproof.workflows.reporting import deliver, reporting_errors


def run_bench(
    name: str,
    spec: Spec,
    benchmark_only: bool,
    module: Any = None,
    server: OpenServer | None = None,
) -> Report:
    """`server` replaces the spec's own."""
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
    workload = Workload(spec, task, load_examples(task, spec) if task else (), baseline)
    start_server = server or (lambda: open_server(spec, spec.repository.absolute()))
    if task is None or benchmark_only:
        return deliver(_measure_only(name, workload, start_server), spec)

    from tritonproof.workflows.checked_load import measure_and_check

    validator = measure_and_check(name, folder, task, workload, start_server)
    return deliver(validator.report, spec, validator.case)


def _measure_only(name: str, workload: Workload, start_server: OpenServer) -> Report:
    spec = workload.spec
    report = Report(name, "unchecked", "measured only; no output was compared", seed=spec.seed)
    why = BENCHMARK_ONLY if workload.task else "no reference is known"
    report.checks.append(check_result("under-load", "skipped", why))
    if workload.task is None:
        report.notes.append(
            "Inputs were made up from the signature. For real ones, add --reference."
        )
    with start_server() as server:
        try:
            server.load(name, spec.model_version)
            if isinstance(workload.task, GenerationTask):
                from tritonproof.workflows import streaming_load

                generator, report.server, report.version = server.generator(
                    name, spec.model_version, workload.task
                )
                streaming_load.measure(workload, generator, report)
            else:
                model = TritonModel(server.client, name, spec.model_version)
                report.server, report.version = server.describe(model), model.version
                workload.run(model, report)
        except (LoadRefused, SignatureMismatch) as error:
            report.checks.append(check_result("load", "fail", str(error)))
            reason = "Run `tritonproof validate` for a diagnosis."
            report.diagnosis = {"stage": "unknown", "reason": reason, "problem": str(error)}
        report.notes += server.notes
        if report.diagnosis and server.managed:
            report.server["log"] = server.log_tail()
    if report.diagnosis:
        report.verdict, report.summary = "fail", report.diagnosis["problem"]
    return report
