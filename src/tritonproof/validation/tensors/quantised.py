"""How a quantised model is judged, since it is far from its reference by design."""

from dataclasses import dataclass, replace
from importlib.metadata import version as library_version

from tritonproof.reports.results import CheckResult, Diagnosis
from tritonproof.serving.server import Server
from tritonproof.tensors import Arrays
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.tensors.artifact import OpenArtifact
from tritonproof.validation.tensors.comparator import TensorComparator
from tritonproof.validation.tensors.deployment import TensorDeployment
from tritonproof.validation.tensors.outputs import Expectation


class ArtifactFailed(ReferenceFailed):
    """A quantised model, which stands in for the reference, gave nothing usable."""

    def __init__(self, message: str, stage: str) -> None:
        super().__init__(message)
        self._stage = stage

    def result(self) -> CheckResult:
        diagnosis = Diagnosis(self._stage, "It does so with no reference involved.")
        detail = f"the quantised model fails: {self}"
        return CheckResult("artifact", "fail", detail, 1, diagnosis=diagnosis)


@dataclass(frozen=True)
class _ServingComparator(TensorComparator):
    # The stage to blame if the baseline itself fails.
    stage: str = "unknown"

    def expect(self, inputs: Arrays) -> Expectation:
        try:
            return super().expect(inputs)
        except ReferenceFailed as error:
            raise ArtifactFailed(str(error), self.stage) from error


def serving_comparator(
    usual: TensorComparator,
    artifact: OpenArtifact | None,
    server: Server,
    deployment: TensorDeployment,
) -> tuple[TensorComparator, tuple[str, ...]]:
    """Return a comparator that holds the server to the model's own file, and any caveat on it."""
    comparator = _ServingComparator(**vars(replace(usual, tight_merged=False)))
    if artifact:
        # One flipped rounding grows through the layers, so only the same runtime on the same
        # batch repeats itself.
        same = artifact.file.whole and server.onnxruntime == library_version("onnxruntime")
        baseline = usual.codec.adapt(artifact.runner)
        comparator = replace(comparator, baseline=baseline, tight_alone=same, stage="export")
        how = "each row need only be nearest to what its file gives in process"
    else:
        same = False
        comparator = replace(comparator, baseline=deployment, tight_alone=server.managed)
        how = "with no file at hand, the server is only compared with itself"
    name = usual.tolerances.precision.name
    return comparator, () if same else (f"{name} serving is not proved tightly: {how}.",)
