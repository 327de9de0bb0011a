"""How a quantised model is judged, since it is far from its reference by design.

Serving is held tightly to the model's own file. That file is held to the reference at the noise of
quantising the reference itself, and its quality is judged on the data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tritonproof.core.check_names import CheckName
from tritonproof.core.deployment import Deployment, TensorOutcome
from tritonproof.core.precisions import ANY_QUANTISATION, OWN_QUANTISATION, Precision
from tritonproof.core.results import CheckResult, Diagnosis
from tritonproof.core.rounds import Round
from tritonproof.core.runner import Runner
from tritonproof.errors import InputError
from tritonproof.tensors import Arrays
from tritonproof.validation.comparison import Comparator, Comparison, Difference, ReferenceFailed
from tritonproof.validation.run import Run
from tritonproof.validation.tensors.artifact import OpenArtifact
from tritonproof.validation.tensors.comparator import TensorComparator
from tritonproof.validation.tensors.outputs import RESPONSE, Expectation
from tritonproof.validation.tolerances import Tolerances


@dataclass(frozen=True)
class NoiseComparators:
    """The ways in which a quantised model is held to its reference."""

    # Holds its answers, at the noise of quantisation.
    noisy: TensorComparator
    # Holds its file, once the rounding is undone.
    dequantised: TensorComparator
    # The checks whose probes are left to the serving comparison alone.
    spared_checks: frozenset[str]


def quantisation_of(run: Run) -> tuple[Precision, bool]:
    """Return the noise that the model's files may have, and whether they may clip activations.

    Raises InputError for files that are not quantised.
    """
    artifacts = run.files.artifacts(run.files.version) if run.files else []
    known = {each.label: found for each in artifacts if (found := each.quantisation())}
    if not known:
        return ANY_QUANTISATION, True
    schemes = [each for each in known.values() if each.is_quantised]
    if not schemes:
        raise InputError(
            f"{next(iter(known))} is not quantised, so it cannot be judged as "
            f"{run.standard.declared_precision}. Leave out --precision, or serve the "
            "quantised file."
        )
    may_clip = any(each.may_clip for each in schemes)
    is_like_ours = any(each.has_weights for each in schemes) and all(e.by_channel for e in schemes)
    return OWN_QUANTISATION if is_like_ours and not may_clip else ANY_QUANTISATION, may_clip


class ArtifactFailed(ReferenceFailed):
    """A quantised model, which stands in for the reference, gave nothing usable."""

    def __init__(self, message: str, stage: str) -> None:
        super().__init__(message)
        self._stage = stage

    def result(self) -> CheckResult:
        diagnosis = Diagnosis(self._stage, "It does so with no reference involved.")
        detail = f"the quantised model fails: {self}"
        return CheckResult(CheckName.ARTIFACT, "fail", detail, 1, diagnosis=diagnosis)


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
    deployment: Deployment,
    served: Runner,
) -> tuple[TensorComparator, tuple[str, ...]]:
    """Return a comparator that holds the server to the model's own file, and any caveat on it."""
    comparator = _ServingComparator(**vars(replace(usual, exact_merged=False, second_opinion=None)))
    if artifact:
        # One flipped rounding grows through the layers, so only the same runtime on the same
        # batch repeats itself.
        same = artifact.file.whole and deployment.shares_library(artifact.file.library)
        baseline = artifact.as_served
        comparator = replace(comparator, baseline=baseline, exact_alone=same, stage="export")
        how = "each row need only be nearest to what its file gives in process"
    else:
        same = False
        comparator = replace(comparator, baseline=served, exact_alone=deployment.managed)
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

    def compare(self, round: Round, outcomes: Sequence[TensorOutcome]) -> list[Comparison]:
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
