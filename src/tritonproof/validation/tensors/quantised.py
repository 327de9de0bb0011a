"""How a quantised model is judged, since it is far from its reference by design.

Serving is held tightly to the model's own file. That file is held to the reference at the noise of
quantising the reference itself, and its quality is judged on the data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version as library_version
from statistics import fmean
from typing import Any, cast

import numpy as np
import onnx

from tritonproof.errors import InputError, RequestFailed
from tritonproof.model_repository.config import Config
from tritonproof.model_repository.onnx_graph import load_graph
from tritonproof.precisions import ANY_QUANTISATION, OWN_QUANTISATION, Precision
from tritonproof.reports.results import CheckResult, Diagnosis
from tritonproof.serving.server import Server
from tritonproof.tensors import Arrays
from tritonproof.triton import onnx_options
from tritonproof.validation.checks import CheckContext
from tritonproof.validation.comparison import Comparator, Comparison, Difference, ReferenceFailed
from tritonproof.validation.deployment import Round
from tritonproof.validation.quality.checks import QualityCheck
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.tensors.artifact import OpenArtifact, candidates
from tritonproof.validation.tensors.comparator import TensorComparator
from tritonproof.validation.tensors.data import predict_alone
from tritonproof.validation.tensors.deployment import Outcome, TensorDeployment
from tritonproof.validation.tensors.outputs import RESPONSE, Expectation
from tritonproof.validation.tolerances import Tolerances

_BYTE_TYPES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
_EXAMPLES_ALONE = 128


@dataclass(frozen=True)
class Quantisation:
    """What a model's files show of how it was quantised."""

    # The noise that such a model may have.
    noise: Precision
    # Whether its activations may be clipped to ranges from calibration, as extreme probes are.
    may_clip: bool


def quantisation_of(target: ValidationTarget) -> Quantisation:
    """Read the scheme from the model's ONNX files, and refuse files that are not quantised."""
    artifacts = list(candidates(target.folder, target.version)) if target.folder else []
    if not artifacts or any(_may_quantise_at_load(each.folder.config()) for each in artifacts):
        return Quantisation(ANY_QUANTISATION, may_clip=True)
    graphs = [load_graph(path).graph for artifact in artifacts for path in artifact.paths]
    tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    nodes = [node for graph in graphs for node in graph.node]
    weights = {n for n, t in tensors.items() if t.data_type in _BYTE_TYPES and len(t.dims) > 1}
    static = any(node.op_type == "QuantizeLinear" for node in nodes)
    if not (weights or static or any("Quantize" in node.op_type for node in nodes)):
        raise InputError(
            f"{artifacts[0].label} is not quantised, so it cannot be judged as "
            f"{target.spec.precision}. Leave out --precision, or serve the quantised file."
        )
    by_channel = {
        node.input[1]
        for node in nodes
        if node.op_type == "MatMulInteger"
        and node.input[-1] in tensors
        and tensors[node.input[-1]].dims
    }
    ours = bool(weights) and weights <= by_channel and not static
    return Quantisation(OWN_QUANTISATION if ours else ANY_QUANTISATION, may_clip=static)


def _may_quantise_at_load(config: Config) -> bool:
    """Say whether TensorRT or OpenVINO runs the model, so that its ONNX file need not show how."""
    accelerators = [
        *onnx_options.accelerators(config, "cpu"),
        *onnx_options.accelerators(config, "gpu"),
    ]
    runtimes = {config.get("backend"), config.get("platform")}
    runtimes |= {accelerator.get("name") for accelerator in accelerators}
    return bool(runtimes & {"tensorrt", "tensorrt_plan", "openvino"})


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
    comparator = _ServingComparator(**vars(replace(usual, tight_merged=False, second_opinion=None)))
    if artifact:
        # One flipped rounding grows through the layers, so only the same runtime on the same
        # batch repeats itself.
        same = artifact.file.whole and server.onnxruntime == library_version("onnxruntime")
        baseline = artifact.as_served
        comparator = replace(comparator, baseline=baseline, tight_alone=same, stage="export")
        how = "each row need only be nearest to what its file gives in process"
    else:
        same = False
        comparator = replace(comparator, baseline=deployment, tight_alone=server.managed)
        how = "with no file at hand, the server is only compared with itself"
    name = usual.tolerances.precision.name
    return comparator, () if same else (f"{name} serving is not proved tightly: {how}.",)


@dataclass(frozen=True)
class QuantisedComparator(Comparator):
    """Holds each answer to the model's own file, and then to the reference at its noise."""

    serving: TensorComparator
    noise: TensorComparator
    tolerances: Tolerances

    def prepared(self, requests: Sequence[Arrays]) -> "QuantisedComparator":
        noise = self.noise.prepared(requests)
        taken = [each for each in requests if noise.accepts(each)]
        return replace(self, serving=self.serving.prepared(taken), noise=noise)

    def accepts(self, request: Arrays) -> bool:
        return self.noise.accepts(request)

    def compare(self, round: Round, outcomes: Sequence[Outcome]) -> list[Comparison]:
        pairs = zip(
            self.serving.compare(round, outcomes), self.noise.compare(round, outcomes), strict=True
        )
        return [self._either(*pair) for pair in pairs]

    def _either(self, served: Comparison, noisy: Comparison) -> Comparison:
        if not served.passed:
            return served
        if not noisy.passed:
            reason = (
                f"{self.noise.tolerances.precision.multiple:g}x the noise of a quantised reference"
            )
            return replace(
                noisy, differences=tuple(replace(d, reason=reason) for d in noisy.differences)
            )
        if served.caveat:
            caveat = "held to the reference at the noise of quantisation"
            return replace(served, differences=(Difference(RESPONSE),), caveat=caveat)
        return served


@dataclass
class QuantisedQualityCheck(QualityCheck):
    """Also finds out whether a loss of quality comes from batching."""

    def run(self, context: CheckContext) -> CheckResult:
        result = super().run(context)
        cause = None if result.status == "pass" else _loss_from_batching(context)
        if cause is None or result.diagnosis is None:
            return result
        if result.status == "fail":
            return replace(result, diagnosis=result.diagnosis.hinting(cause))
        return replace(result, notes=(cause,))


def _loss_from_batching(context: CheckContext) -> str | None:
    deployment = cast(TensorDeployment, context.deployment)
    examples = context.session.examples[:_EXAMPLES_ALONE]
    own = context.data.reference[:_EXAMPLES_ALONE]
    batched: Sequence[Any] = context.data.served[:_EXAMPLES_ALONE]
    if deployment.codec.capacity.max_rows == 1 or any(each is None for each in batched):
        return None
    try:
        alone = [predict_alone(deployment.codec, deployment, example)[0] for example in examples]
    except RequestFailed:
        return None
    agreements = (context.target.task.agreement(examples, own, side) for side in (batched, alone))
    together, apart = (next(iter(each.values())) for each in agreements)
    gains = np.subtract(apart, together)
    # More than half of the loss must go, and by more than chance explains.
    if 2 * (1 - fmean(apart)) >= 1 - fmean(together) or gains.sum() <= 2 * np.linalg.norm(gains):
        return None
    return (
        f"The loss comes from batching: agreement is {fmean(together):.3f} in batches, and "
        f"{fmean(apart):.3f} for each row alone. Dynamic quantisation takes one scale for a whole "
        "batch, so set max_batch_size to 1, or quantise statically."
    )
