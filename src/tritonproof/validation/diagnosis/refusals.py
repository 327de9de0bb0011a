"""Name the stage when a model never got as far as answering."""

from tritonproof.errors import InputError, LoadRefused, SignatureMismatch
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.lint import lint
from tritonproof.model_repository.onnx_graph import read_facts
from tritonproof.reports.results import Diagnosis
from tritonproof.tasks.base import TensorTask
from tritonproof.tensors import DYNAMIC
from tritonproof.triton.model import TritonModel
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.tensors.artifact import candidates, members

AUTO_COMPLETION = (
    "The config gives no max_batch_size, so Triton's auto-completion took the first axis for the "
    "batch. If it is not one, set max_batch_size to 0 and give the dims of each tensor."
)


def batching_was_guessed(target: ValidationTarget, model: TritonModel) -> bool:
    """Say whether Triton batches a model whose own config does not ask for that."""
    written = target.folder.config() if target.folder else model.config
    return bool(int(model.config.get("max_batch_size", 0)) and not written.get("max_batch_size"))


def explain_load(folder: ModelFolder, version: int | None) -> Diagnosis:
    """Say why Triton refused to load a model, from lint and from loading it in process."""
    for member, _ in members(folder, version):
        for finding in lint(member):
            if finding.severity == "error":
                return Diagnosis(finding.stage, str(finding))
    graphs = list(candidates(folder, version))
    for artifact in graphs:
        try:
            inferred = artifact.runner().signature.outputs
        except LoadRefused:
            return Diagnosis("export", f"ONNX Runtime in process refuses {artifact.label} too.")
        for declared, actual in zip(read_facts(artifact.paths[-1]).outputs, inferred, strict=False):
            if (declared.shape or ()).count(DYNAMIC) > actual.shape.count(DYNAMIC):
                reason = f"An axis of '{actual.name}' is declared dynamic, but frozen in the graph."
                return Diagnosis("export", reason)
    if graphs and graphs[0].whole:
        return Diagnosis(
            "config", f"{graphs[0].label} loads in process, so the config is at fault."
        )
    return Diagnosis("unknown", "Lint finds nothing wrong, so see Triton's reason above.")


def explain_signature(target: ValidationTarget, task: TensorTask) -> Diagnosis | None:
    """Say whether the graph or the config lacks what the task needs, if a graph is at hand."""
    name_map = target.spec.name_map
    for artifact in candidates(target.folder, target.version) if target.folder else ():
        try:
            outputs = task.model_outputs(artifact.runner().signature, name_map)
            artifact.open((task.inputs, outputs), name_map)
        except (SignatureMismatch, LoadRefused, InputError):
            if artifact.whole:
                return Diagnosis("export", f"The graph in {artifact.label} is like that too.")
        else:
            return Diagnosis("config", f"{artifact.label} has what is needed; the config does not.")
    return None
