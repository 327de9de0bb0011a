"""Run `bench`, which measures a model under load and by default checks what it answers there."""

from dataclasses import replace
from functools import partial
from typing import Any

from tritonproof.benchmark import gates
from tritonproof.benchmark.alternation import speed_checks
from tritonproof.benchmark.tensors import SignatureWorkload
from tritonproof.benchmark.under_load import checks_under_load
from tritonproof.benchmark.workload import Workload, workload_for
from tritonproof.core.check_names import CheckName
from tritonproof.core.reference import NoReference
from tritonproof.core.results import CheckResult, Diagnosis, Json, decide
from tritonproof.deployments import deployment_on
from tritonproof.errors import InputError, LoadRefused, SignatureMismatch
from tritonproof.plan import Plan
from tritonproof.reports.building import Draft
from tritonproof.reports.report import BENCHMARK_ONLY, Report
from tritonproof.serving.launchers import OpenServer
from tritonproof.spec import Spec
from tritonproof.tasks import load_examples
from tritonproof.tasks.signature.made_up import MadeUpRequest
from tritonproof.workflows import replicas, targets
from tritonproof.workflows.export_keys import unapplied_keys
from tritonproof.workflows.reporting import deliver, reporting_errors
from tritonproof.workflows.validation_job import ValidationJob

_MADE_UP = (
    "Inputs were made up from the signature, and a model may refuse those. For real ones, give "
    "recorded requests as --data, or add --reference."
)


def run_bench(
    name: str,
    spec: Spec,
    benchmark_only: bool,
    own_reference: Any = None,
    server: OpenServer | None = None,
) -> Report:
    """Measure the named model, and write its reports.

    `own_reference` is a reference that the caller has loaded. `server` replaces the spec's own.
    """
    path = spec.benchmark.baseline
    if path and spec.report_dir and spec.report_dir in (path, path.parent):
        raise InputError("This run would overwrite its own baseline. Choose another --report-dir.")
    with reporting_errors(name, spec.report_dir):
        baseline = gates.read_baseline(path) if path else None
        return _bench(name, spec, baseline, benchmark_only, own_reference, server)


def _bench(
    name: str,
    given: Spec,
    baseline: gates.Baseline | None,
    benchmark_only: bool,
    own_reference: Any,
    server: OpenServer | None,
) -> Report:
    spec, folder = targets.resolve(name, given, own_reference)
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
    has_task = spec.model or own_reference is not None or spec.data.source or spec.compare_speed
    start_server = replicas.server_opener(name, spec, server)
    if has_task:
        with targets.opened_judge(name, spec, own_reference) as judge:
            plan = Plan(name, spec, judge, load_examples(judge.task, spec), folder)
            workload = workload_for(spec, plan, baseline)
            if benchmark_only or not (_has_reference(plan) or spec.compare_speed):
                draft = _measure_only(name, workload, start_server)
            else:
                draft = _measure_and_compare(plan, workload, start_server)
    else:
        draft = _measure_only(name, SignatureWorkload(spec, None, baseline), start_server)
    return deliver(draft.adding(notes=list(map(str, unapplied))), spec).report


def _has_reference(plan: Plan | None) -> bool:
    return plan is not None and not isinstance(plan.judge.opaque, NoReference)


def _measure_and_compare(plan: Plan, workload: Workload, start_server: OpenServer) -> Draft:
    beside: dict[str, object] = {"golden_only": False, "reference_first": False}
    if plan.judge.needs_server_devices(plan.spec):
        # The reference runs beside the server here.
        beside["reference_runtime"] = "torch"
    plan = replace(plan, spec=plan.spec.model_copy(update=beside), looks_inside=False)
    job = ValidationJob(
        plan, speed_checks(plan), choose_checks=partial(checks_under_load, workload)
    )
    return job.run(start_server)


def _measure_only(name: str, workload: Workload, start_server: OpenServer) -> Draft:
    plan = workload.plan
    is_made_up = plan is None or isinstance(plan.examples[0], MadeUpRequest)
    unchecked = CheckResult(
        "under-load",
        "skipped",
        BENCHMARK_ONLY if _has_reference(plan) else "no reference is known",
        headline="measured only; no output was compared",
        notes=(_MADE_UP,) if is_made_up else (),
    )
    results = [unchecked]
    described: Json = {}
    version = None
    with start_server() as server:
        deployment = deployment_on(server, name, workload.spec.model_version)
        try:
            deployment.load()
            connection, client = workload.connect(deployment)
            described = dict(connection.description)
            version = connection.version
            results += workload.measure(client, workload.requests(client))
        except (LoadRefused, SignatureMismatch) as error:
            diagnosis = Diagnosis("unknown", "Run `tritonproof validate` for a diagnosis.")
            results.append(CheckResult(CheckName.LOAD, "fail", str(error), 1, diagnosis=diagnosis))
        if decide(results) == "fail" and server.managed:
            described["log"] = server.log_tail()
    facts = {"version": version, "server": described, "seed": workload.spec.seed}
    return Draft(name, results, measuring_only=True, opening_notes=server.notes, facts=facts)
