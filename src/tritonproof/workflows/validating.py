"""`validate` and `check`: serve a model, compare it, and for `check`, publish it."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from tritonproof.errors import InputError, LoadRefused
from tritonproof.model_repository import config as configs
from tritonproof.reports.report import Report
from tritonproof.runners.triton.model import TritonModel, signature_of
from tritonproof.serving.launchers import OpenServer, launcher_for, open_server
from tritonproof.spec import Spec
from tritonproof.spec.loading import reference_of
from tritonproof.tasks import load_examples, open_task
from tritonproof.tensors import Signature
from tritonproof.validation.exercise import Subject
from tritonproof.validation.reference import open_reference
from tritonproof.validation.validator import Validator
from tritonproof.workflows import targets
from tritonproof.workflows.exporting import ExportJob
from tritonproof.workflows.reporting import deliver


def validate(name: str, spec: Spec, module: Any = None, server: OpenServer | None = None) -> Report:
    """`module` is a reference that the caller has loaded. `server` replaces the spec's own."""
    spec, folder = targets.resolve(name, spec)
    if spec.model is None and module is None:
        raise InputError(
            f"'{name}' has no manifest that says what it must equal. "
            "Name the torch model with --reference."
        )
    task = open_task(spec, module)
    subject = Subject(name, spec, task, load_examples(task, spec), folder)
    validator = _run(subject, server or (lambda: open_server(spec, spec.repository.absolute())))
    return deliver(validator.report, spec, validator.case)


def check(spec: Spec, module: Any = None) -> Report:
    for key in ("url", "model_version"):
        if getattr(spec, key):
            raise spec.mistake(
                key,
                f"`check` serves a new export itself, so '{key}' is for `validate`. Leave it out.",
            )
    job = ExportJob(spec)
    task = open_task(spec)
    judged_by = reference_of(spec).model_copy(update={"precision": spec.precision or "fp32"})
    reference_task = open_task(judged_by, module) if spec.reference or module is not None else task
    examples = load_examples(reference_task, spec)
    # A server that cannot be had should not cost an export.
    launcher_for(spec.server)
    with job.candidate(task) as candidate:
        subject = Subject(job.target.name, judged_by, reference_task, examples, candidate.folder)
        validator = _run(subject, lambda: open_server(spec, candidate.folder.root))
        report = validator.report
        accepted = report.verdict == "inconclusive" and spec.accept_inconclusive
        report.published = report.verdict == "pass" or accepted
        if report.published:
            candidate.publish(
                verdict=report.verdict, accepted_inconclusive=accepted, validation=_record(report)
            )
        elif report.verdict == "inconclusive":
            report.notes.append("Give more --data, or publish it with --accept-inconclusive.")
        return deliver(report, spec, validator.case, candidate.folder)


def _run(subject: Subject, start_server: OpenServer) -> Validator:
    with open_reference(subject.task, subject.spec) as reference:
        validator = Validator(subject, reference)
        if subject.spec.reference_first:
            with suppress(LoadRefused):
                validator.run_reference_first(_signature_ahead(subject, start_server))
        with start_server() as server:
            validator.run(server)
    return validator


def _signature_ahead(subject: Subject, start_server: OpenServer) -> Signature:
    """From the config if it is complete. Otherwise only a short visit to the server can tell."""
    if subject.folder and not subject.spec.url:
        manifest = subject.folder.manifest(subject.spec.model_version)
        signature = signature_of(
            configs.parse(manifest.config) if manifest else subject.folder.config()
        )
        if signature.inputs and signature.outputs:
            return signature
    with start_server() as server:
        server.load(subject.name, subject.spec.model_version)
        return TritonModel(server.client, subject.name, subject.spec.model_version).signature


def _record(report: Report) -> dict[str, Any]:
    data = report.to_dict()
    kept = ("summary", "examples", "seed", "metrics", "tolerances", "quality", "reference", "notes")
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "server": {key: value for key, value in data["server"].items() if key != "url"},
        **{key: data[key] for key in kept},
    }
