"""Name the stage when a model never got as far as answering."""

import re

from tritonproof.core.artifact import ModelFiles
from tritonproof.core.binding import signature_for
from tritonproof.core.check_names import CheckName
from tritonproof.core.results import CheckResult, Diagnosis
from tritonproof.errors import InputError, LoadRefused, SignatureMismatch
from tritonproof.tasks.base import TensorTask
from tritonproof.tensors import Signature
from tritonproof.validation.run import Run
from tritonproof.validation.tensors.artifact import bound_file

AUTO_COMPLETION = (
    "The config gives no max_batch_size, so Triton's auto-completion took the first axis for the "
    "batch. If it is not one, set max_batch_size to 0 and give the dims of each tensor."
)


def explain_load(files: ModelFiles, refusal: str) -> Diagnosis:
    """Say why the server refused to load a model, from lint and from loading it in process."""
    if found := files.lint_error():
        return found
    artifacts = files.artifacts(files.version)
    if failed := re.search(r"failed to load '([^']+)'", refusal):
        # Another step's file is not what was refused.
        artifacts = [artifact for artifact in artifacts if artifact.model == failed[1]]
    for artifact in artifacts:
        try:
            loaded = artifact.load(Signature((), ()))
        except LoadRefused:
            reason = f"{artifact.runtime} in process refuses {artifact.label} too."
            return Diagnosis("export", reason)
        name = artifact.frozen_output(loaded.signature)
        if name and f"'{name}'" in refusal:
            reason = f"An axis of '{name}' is declared dynamic, but frozen in the graph."
            return Diagnosis("export", reason)
    if artifacts and artifacts[0].whole:
        reason = f"{artifacts[0].label} loads in process, so the config is at fault."
        return Diagnosis("config", reason)
    return Diagnosis("unknown", "Lint finds nothing wrong, so see Triton's reason above.")


def load_failure(files: ModelFiles, error: Exception) -> CheckResult:
    """Return the failed check that a refusal to load amounts to."""
    detail = f"Triton refused to load it: {error}"
    return CheckResult(CheckName.LOAD, "fail", detail, 1, diagnosis=explain_load(files, str(error)))


def explain_signature(run: Run, task: TensorTask) -> Diagnosis | None:
    """Say whether the file or the config lacks what the task needs, if a file is at hand."""
    if not (run.files and run.model_reference):
        return None
    for artifact in run.files.artifacts(run.files.version):
        try:
            loaded = artifact.load(signature_for(task.inputs, task.outputs))
            outputs = task.model_outputs(loaded.signature, run.name_map)
            bound_file(loaded, (task.inputs, outputs), run.name_map)
        except (SignatureMismatch, LoadRefused, InputError):
            if artifact.whole:
                return Diagnosis("export", f"The graph in {artifact.label} is like that too.")
        else:
            return Diagnosis("config", f"{artifact.label} has what is needed; the config does not.")
    return None
