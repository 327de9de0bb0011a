"""`validate` and `check`: serve a model, compare it, and for `check`, publish it."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from tritonproof.errors import InputError
from tritonproof.reports.report import Report, check_result
from tritonproof.serving.launchers import OpenServer, launcher_for, open_server
from tritonproof.spec import Spec
from tritonproof.spec.layouts import each_layout
from tritonproof.spec.loading import reference_of
from tritonproof.tasks import load_examples, open_task
from tritonproof.validation import validator_for
from tritonproof.validation.reference import open_reference
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.teacher import Teacher
from tritonproof.validation.validator import Validator
from tritonproof.workflows import targets
from tritonproof.workflows.export import ExportJob
from tritonproof.workflows.reporting import deliver


def run_validate(
    name: str, spec: Spec, module: Any = None, server: OpenServer | None = None
) -> Report:
    """`module` is a reference that the caller has loaded. `server` replaces the spec's own."""
    _require_golden_settings(spec)
    spec, folder = targets.resolve(name, spec, module is not None)
    if spec.model is None and module is None:
        raise InputError(
            f"'{name}' has no manifest that says what it must equal. "
            "Name the torch model with --reference."
        )
    task = open_task(spec, module)
    subject = ValidationTarget(name, spec, task, load_examples(task, spec), folder)
    teacher = Teacher.of(subject)
    validator_for(subject).preflight(subject)
    start_server = server or (lambda: open_server(spec, spec.repository.absolute()))
    validator = _run(subject, teacher, start_server)
    return deliver(validator.report, spec, validator.case, files=validator.files)


def run_check(spec: Spec, given: Any = None, module: Any = None) -> Report:
    """`given` is the caller's own model, and `module` the caller's own reference."""
    for key in ("url", "model_version", "golden_only"):
        if getattr(spec, key):
            raise spec.mistake(
                key,
                f"`check` proves a new export itself, so '{key}' is for `validate`. Leave it out.",
            )
    _require_golden_settings(spec)
    first, *others = each_layout(spec)
    report = _check_layout(first, given, module)
    for layout in others if report.exit_code == 0 else ():
        other = _check_layout(layout, given, module)
        detail = f"{other.name}: {other.summary}"
        report.checks.append(check_result(f"layout {other.name}", other.verdict, detail))
        report.notes.append(f"Layout {detail}.")
        if other.exit_code:
            other.notes.append(
                f"{report.name} passed, and was published as version {report.version}."
            )
            return deliver(other, spec)
    return deliver(report, spec) if others and report.exit_code == 0 else report


def _check_layout(spec: Spec, given: Any, module: Any) -> Report:
    if spec.onnx_file and given is None:
        given = module
    job = ExportJob(spec, given)
    judged_by = reference_of(spec).model_copy(update={"precision": job.exporter.precision})
    task = open_task(judged_by, module) if spec.reference or module is not None else job.task
    subject = ValidationTarget(job.target.name, judged_by, task, load_examples(task, spec), None)
    teacher = Teacher.of(subject)
    # What cannot be had should not cost an export.
    validator_for(subject).preflight(subject)
    if spec.format == "popef" and spec.server.chosen_launcher == "embedded":
        raise InputError(
            "The embedded Triton has no Poplar backend. Give --triton-binary or --image."
        )
    launcher_for(spec.server)

    with job.candidate() as candidate:
        names = {"name_map": candidate.manifest.spec.get("name_map", spec.name_map)}
        subject = replace(subject, spec=judged_by.model_copy(update=names), folder=candidate.folder)
        validator = _run(subject, teacher, lambda: open_server(spec, candidate.folder.root))
        report = validator.report
        accepted = report.verdict == "inconclusive" and spec.accept_inconclusive
        report.published = report.verdict == "pass" or accepted
        if report.published:
            candidate.publish(
                verdict=report.verdict, accepted_inconclusive=accepted, validation=_record(report)
            )
        elif report.verdict == "inconclusive":
            report.notes.append("Give more --data, or publish it with --accept-inconclusive.")
        return deliver(report, spec, validator.case, candidate.folder, validator.files)


def _run(subject: ValidationTarget, teacher: Teacher | None, start_server: OpenServer) -> Validator:
    with open_reference(subject.task, subject.spec, subject.files) as reference:
        validator = validator_for(subject)(subject, reference)
        if subject.spec.runs_reference_first:
            validator.run_reference_first(start_server)
        with start_server() as server:
            validator.run(server)
        if teacher:
            teacher.judge(validator)
    validator.record_golden()
    return validator


def _require_golden_settings(spec: Spec) -> None:
    if (spec.golden_only or spec.update_golden) and not spec.golden:
        raise InputError("No golden file is named. Add --golden FILE.")
    if spec.golden_only and spec.update_golden:
        raise InputError(
            "Outputs are recorded only once they match the reference. Drop --golden-only."
        )


def _record(report: Report) -> dict[str, Any]:
    data = report.to_dict()
    kept = ("summary", "examples", "seed", "metrics", "tolerances", "quality", "reference", "notes")
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "server": {key: value for key, value in data["server"].items() if key != "url"},
        **{key: data[key] for key in kept},
    }
