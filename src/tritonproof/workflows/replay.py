"""`replay`: send a saved case again."""

from functools import partial
from pathlib import Path

from tritonproof.core.results import CheckResult, Diagnosis, pass_if
from tritonproof.deployments import deployment_on
from tritonproof.deployments.coded import RAW_INPUTS, CodedConnection
from tritonproof.deployments.user_codec import UserCodec
from tritonproof.errors import InputError, LoadRefused
from tritonproof.modalities import MODALITIES, load_part
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.storage import open_repository
from tritonproof.reports.building import Draft
from tritonproof.reports.report import Report
from tritonproof.serving.launchers import open_server
from tritonproof.spec import Spec
from tritonproof.spec.locations import located
from tritonproof.validation.saved_case import SavedCase


def run_replay(path: Path, spec: Spec) -> Report:
    """Send the case to the model's current version, and fail if it still goes wrong."""
    case = SavedCase.load(path, lambda kind: load_part(MODALITIES[kind].recording))
    repository = spec.repository
    if not spec.url:
        if "repository" not in spec.model_fields_set:
            if case.repository is None:
                raise InputError(f"{path} came from a running server. Give --url or --repository.")
            repository = located(case.repository, path.parent)
        ModelFolder.existing(open_repository(repository), case.model)
    version = spec.model_version or case.model_version
    with open_server(spec, repository.absolute()) as server:
        deployment = deployment_on(server, case.model, version)
        try:
            deployment.load()
        except LoadRefused as error:
            raise LoadRefused(f"Triton refused to load '{case.model}': {error}") from error
        with_codec = None
        if spec.codec:
            with_codec = partial(CodedConnection, UserCodec.load(spec.codec), raw_inputs=RAW_INPUTS)
        connection = case.recording.connect(deployment, with_codec)
        worst = case.replay(connection)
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
    facts = {"version": connection.version, "server": dict(connection.description)}
    return Draft(case.model, [result], facts=facts).build()
