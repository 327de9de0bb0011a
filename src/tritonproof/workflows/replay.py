"""`replay`: send a saved case again."""

from pathlib import Path

from tritonproof.errors import InputError, LoadRefused
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.storage import open_repository
from tritonproof.reports.building import build_report
from tritonproof.reports.report import Report
from tritonproof.reports.results import CheckResult, Diagnosis, pass_if
from tritonproof.serving.launchers import open_server
from tritonproof.spec import Spec
from tritonproof.spec.locations import located
from tritonproof.validation.saved_case import SavedCase


def run_replay(path: Path, spec: Spec) -> Report:
    """Send the case to the model's current version, and fail if it still goes wrong."""
    case = SavedCase.load(path)
    repository = spec.repository
    if not spec.url:
        if "repository" not in spec.model_fields_set:
            if case.repository is None:
                raise InputError(f"{path} came from a running server. Give --url or --repository.")
            repository = located(case.repository, path.parent)
        ModelFolder.existing(open_repository(repository), case.model)
    version = spec.model_version or case.model_version
    with open_server(spec, repository.absolute()) as server:
        try:
            server.load(case.model, version)
        except LoadRefused as error:
            raise LoadRefused(f"Triton refused to load '{case.model}': {error}") from error
        deployment = case.recording.connect(server, case.model, version)
        worst = case.replay(deployment)
    detail = f"the saved case {'now passes' if worst.passed else f'fails again: {worst.message}'}"
    result = CheckResult(
        "replay",
        pass_if(worst.passed),
        detail,
        compared=1,
        examples=1,
        headline=detail,
        diagnosis=Diagnosis(case.stage, "As found when the case was saved."),
    )
    described = dict(deployment.description)
    return build_report(case.model, [result], version=deployment.version, server=described)
