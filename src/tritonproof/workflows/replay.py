"""`replay`: send a saved case again."""

from pathlib import Path

from tritonproof.errors import InputError, LoadRefused
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.reports.report import Report, check_result
from tritonproof.serving.launchers import open_server
from tritonproof.spec import Spec
from tritonproof.triton.model import TritonModel
from tritonproof.validation.saved_case import SavedCase


def run_replay(path: Path, spec: Spec) -> Report:
    case = SavedCase.load(path)
    repository = spec.repository
    if not spec.url:
        if "repository" not in spec.model_fields_set:
            if case.repository is None:
                raise InputError(f"{path} came from a running server. Give --url or --repository.")
            repository = path.parent / case.repository
        ModelFolder.existing(repository, case.model)
    version = spec.model_version or case.model_version
    with open_server(spec, repository.absolute()) as server:
        try:
            server.load(case.model, version)
        except LoadRefused as error:
            raise LoadRefused(f"Triton refused to load '{case.model}': {error}") from error
        model = TritonModel(server.client, case.model, version)
        ruling = case.replay(model)
        report = Report(case.model, "pass", "the saved case now passes", model.version, examples=1)
        report.server = server.describe(model)
    if not ruling.passed:
        report.verdict, report.summary = "fail", f"the saved case fails again: {ruling.describe()}"
        report.diagnosis = {"stage": case.stage, "reason": "As found when the case was saved."}
    report.checks.append(check_result("replay", report.verdict, report.summary))
    return report
