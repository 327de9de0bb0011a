"""`check`: export a model, serve and validate the export, and publish it only if it passed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from tritonproof.benchmark.alternation import with_speed_check
from tritonproof.errors import InputError, ModelError, ServerError
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.upkeep import served_state
from tritonproof.reports.report import Report
from tritonproof.serving.launchers import launcher_for, open_server
from tritonproof.spec import Spec
from tritonproof.spec.layouts import each_layout
from tritonproof.spec.loading import reference_of
from tritonproof.tasks.base import Task
from tritonproof.validation.cluster.reading import load_examples
from tritonproof.validation.golden_checks import require_golden_settings
from tritonproof.validation.run import Validation
from tritonproof.validation.target import ValidationTarget
from tritonproof.workflows.export import ExportJob
from tritonproof.workflows.reporting import deliver
from tritonproof.workflows.targets import opened_task


def run_check(spec: Spec, given: Any = None, module: Any = None) -> Report:
    """Check each layout of the spec in turn, and stop at the first that is not published.

    `given` is the caller's own model, and `module` the caller's own reference.
    """
    for key in ("url", "model_version", "golden_only"):
        if getattr(spec, key):
            raise spec.mistake(
                key,
                f"`check` proves a new export itself, so '{key}' is for `validate`. Leave it out.",
            )
    require_golden_settings(spec)
    first, *others = each_layout(spec)
    report = _check_layout(first, given, module)
    if report.exit_code or not others:
        return report
    for layout in others:
        other = _check_layout(layout, given, module)
        if other.exit_code:
            note = f"{report.name} passed, and was published as version {report.version}."
            return deliver(replace(other, notes=[*other.notes, note]), spec)
        detail = f"{other.name}: {other.summary}"
        entry = {
            "name": f"layout {other.name}",
            "status": other.verdict,
            "detail": detail,
            "compared": other.examples,
        }
        notes = [*report.notes, f"Layout {detail}."]
        report = replace(report, checks=[*report.checks, entry], notes=notes)
    return deliver(report, spec)


def _check_layout(spec: Spec, given: Any, module: Any) -> Report:
    if spec.onnx_file and given is None:
        given = module
    job = ExportJob(spec, given)
    spec = job.spec
    judged_by = reference_of(spec).model_copy(update={"precision": job.exporter.precision})
    if spec.state and module is None and not (spec.reference or job.task.black_box):
        module = job.task.checkpoint
    if not spec.reference and module is None:
        return _validate_export(spec, job, judged_by, job.task)
    with opened_task(job.target.name, judged_by, module) as task:
        return _validate_export(spec, job, judged_by, task)


def _validate_export(spec: Spec, job: ExportJob, judged_by: Spec, task: Task) -> Report:
    target = ValidationTarget(job.target.name, judged_by, task, load_examples(task, spec), None)
    # What cannot be had should not cost an export.
    validation = with_speed_check(Validation.plan(target))
    if spec.format == "popef" and spec.server.chosen_launcher == "embedded":
        raise InputError(
            "The embedded Triton has no Poplar backend. Give --triton-binary or --image."
        )
    launcher_for(spec.server)

    with _saying_what_is_served(job.target), job.candidate() as candidate:
        names = {"name_map": candidate.manifest.spec.get("name_map", spec.name_map)}
        target = replace(target, spec=judged_by.model_copy(update=names), folder=candidate.folder)
        validation = replace(validation, target=target)
        outcome = validation.run(lambda: open_server(spec, candidate.folder.root))
        report = outcome.report
        accepted = report.verdict == "inconclusive" and spec.accept_inconclusive
        report = replace(report, published=report.verdict == "pass" or accepted)
        if report.published:
            candidate.publish(
                verdict=report.verdict,
                accepted_inconclusive=accepted,
                validation=validation_record(report),
            )
        elif report.verdict == "inconclusive":
            advice = "Give more --data, or publish it with --accept-inconclusive."
            report = replace(report, notes=[*report.notes, advice])
        elif report.verdict == "fail":
            candidate.record_failure(validation_record(report))
        if not report.published:
            report = replace(report, serving=served_state(job.target))
        return deliver(report, spec, outcome.case, candidate.folder, outcome.files)


@contextmanager
def _saying_what_is_served(folder: ModelFolder) -> Iterator[None]:
    """Add the served version to an error that ends a check before it has a report."""
    try:
        yield
    except (ModelError, ServerError) as error:
        error.args = (f"{error}\n{served_state(folder)['detail']}",)
        raise


def validation_record(report: Report) -> dict[str, Any]:
    """Return what the manifest keeps of the validation."""
    data = report.to_dict()
    kept = ("summary", "examples", "seed", "metrics", "tolerances", "quality", "reference", "notes")
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "server": {key: value for key, value in data["server"].items() if key != "url"},
        **{key: data[key] for key in kept},
    }
