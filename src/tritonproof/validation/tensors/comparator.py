"""Hold tensor responses to the reference, within tolerances that are measured on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tritonproof.errors import RequestFailed
from tritonproof.runners import Runner
from tritonproof.runners.binding import Port
from tritonproof.tasks.base import Codec
from tritonproof.tensors import Array, Arrays, is_text, take_rows
from tritonproof.validation.comparison import (
    Comparison,
    Difference,
    ReferenceFailed,
    describe_failure,
)
from tritonproof.validation.deployment import Round
from tritonproof.validation.tensors.deployment import Outcome
from tritonproof.validation.tensors.outputs import (
    RESPONSE,
    Expectation,
    OutputErrors,
    compare_outputs,
    stray_row,
)
from tritonproof.validation.tensors.rounding import RoundingMeter
from tritonproof.validation.tolerances import DRAWS, Tolerances

# A response that uses more of its tolerance than this gets one that is measured on its own input.
_MEASURED_SHARE = 1 / 3
_LOOSE = "no tolerance applied, only shape, finiteness and mixed-up rows"


@dataclass(frozen=True, kw_only=True)
class TensorComparison(Comparison):
    """A comparison, with what was expected and the tolerances that were applied."""

    expected: Expectation
    tolerances: Tolerances


def output_errors(
    own: Expectation, outcome: Outcome, everyone: Sequence[Expectation], tight: bool
) -> OutputErrors:
    """Measure one response. Unless `tight`, each row need only be nearest to its own answer."""
    if isinstance(outcome, RequestFailed):
        return OutputErrors(problem=describe_failure(outcome))
    errors = compare_outputs(own, outcome, exact_text=tight)
    if tight:
        return errors
    problem = errors.problem or stray_row(errors.served, own, everyone)
    return OutputErrors(problem=problem, served=errors.served)


@dataclass(frozen=True)
class TensorComparator:
    """Compares each response with what the baseline gives for the same request."""

    codec: Codec
    outputs: Sequence[Port]
    # The reference; or, for a quantised model, its own file.
    baseline: Runner
    tolerances: Tolerances
    # Without one, every response is held to `tolerances` as they are.
    meter: RoundingMeter | None
    # Whether the numbers must match, for a request that is alone and for one that may be merged.
    tight_alone: bool = True
    tight_merged: bool = True
    # What `prepared` has worked out, by the id of each request.
    known: Mapping[int, tuple[Arrays, Expectation]] = field(default_factory=dict)

    def expect(self, inputs: Arrays) -> Expectation:
        """Return what the baseline gives, or raise ReferenceFailed if that is unusable."""
        if id(inputs) in self.known:
            return self.known[id(inputs)][1]
        try:
            outputs = self.baseline.run(inputs)
        except RequestFailed as error:
            raise ReferenceFailed(str(error)) from error
        significant = self.codec.significant(inputs)
        pads = self.codec.server_pads
        # The baseline may be the model under test, so its outputs must have the right form too.
        blank = {port.name: _blank(port, significant, outputs) for port in self.outputs}
        form = compare_outputs(Expectation(blank, significant, pads), outputs, exact_text=False)
        if form.problem and not (form.served and _only_under_padding(form.served, significant)):
            raise ReferenceFailed(form.problem)
        return Expectation(outputs | form.served, significant, pads)

    def prepared(self, requests: Sequence[Arrays]) -> "TensorComparator":
        distinct = {id(inputs): inputs for inputs in requests}
        known = {key: (inputs, self.expect(inputs)) for key, inputs in distinct.items()}
        return replace(self, known=known)

    def fixed_at(self, tolerances: Tolerances) -> "TensorComparator":
        """Return a comparator for experiments, which keeps to the tolerances of one failure."""
        return replace(self, tolerances=tolerances, meter=None)

    def compare(self, round: Round, outcomes: Sequence[Outcome]) -> list[Comparison]:
        tight = self.tight_merged if round.concurrent else self.tight_alone
        expected = [self.expect(inputs) for inputs in round.requests]
        comparisons: list[Comparison] = []
        for inputs, own, outcome in zip(round.requests, expected, outcomes, strict=True):
            errors = output_errors(own, outcome, expected, tight)
            tolerances = self._tolerances_for(inputs, errors)
            comparison = TensorComparison(
                inputs,
                errors.served or None,
                self.codec.traits(inputs),
                errors.differences(tolerances) or (Difference(RESPONSE),),
                None if tight else _LOOSE,
                expected=own,
                tolerances=tolerances,
            )
            comparisons.append(comparison)
        return comparisons

    def _tolerances_for(self, inputs: Arrays, errors: OutputErrors) -> Tolerances:
        """Some inputs magnify rounding. Measuring is slow, so it is done only where it matters."""
        usual = self.tolerances
        if self.meter is None or errors.problem or errors.ratio(usual) <= _MEASURED_SHARE:
            return usual
        if not all(usual.could_excuse(name, error) for name, error in errors.errors.items()):
            return usual
        rows = sorted({int(np.argmax(each)) for each in errors.row_errors.values()})
        return usual.including(self.meter.measure(take_rows(inputs, rows), DRAWS))


def _only_under_padding(outputs: Arrays, significant: Array) -> bool:
    """Whether all that is not finite is padding, where a reference may hold anything."""
    return all(np.isfinite(a[significant]).all() for a in outputs.values() if not is_text(a))


def _blank(port: Port, significant: Array, outputs: Arrays) -> Array:
    """The shape and type that an output must have. Sizes that the port leaves open are its own."""
    if port.kind == "text":
        return np.full(len(significant), "")
    own = outputs[port.name].shape if port.name in outputs else ()
    sizes = dict(enumerate(own)) | dict(enumerate(significant.shape))
    shape = [n if isinstance(n, int) else sizes.get(axis, 0) for axis, n in enumerate(port.axes)]
    return np.zeros(shape, float if port.kind == "float" else int)
