"""The standard that responses are held to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tritonproof.errors import RequestFailed
from tritonproof.runners import Runner
from tritonproof.runners.binding import Port
from tritonproof.tasks.base import Codec
from tritonproof.tensors import Array, Arrays, is_text, take_rows
from tritonproof.validation.comparison import Comparison, Expectation, compare, stray_row
from tritonproof.validation.exchange import Outcome, attempt
from tritonproof.validation.tolerances import Tolerances


@dataclass(frozen=True)
class Ruling:
    comparison: Comparison
    allowed: Mapping[str, float]
    # False where the numbers may rightly differ, and only their shape and owner were checked.
    tight: bool = True

    @property
    def ratio(self) -> float:
        return self.comparison.ratio(self.allowed) if self.tight or self.comparison.problem else 0

    @property
    def passed(self) -> bool:
        return self.ratio <= 1

    def describe(self) -> str:
        return self.comparison.describe(self.allowed)


class OracleFailed(Exception):
    """The side that sets the expectation could not run. That is a finding, not an error."""


def compared(expected: Expectation, outcome: Outcome, tight: bool) -> Comparison:
    if isinstance(outcome, RequestFailed):
        return Comparison(problem=f"the request failed ({' '.join(str(outcome).split()):.240})")
    return compare(expected, outcome, exact_text=tight)


def rule_on_round(
    expected: Sequence[Expectation],
    outcomes: Sequence[Outcome],
    allowed: Mapping[str, float],
    tight: bool,
) -> list[Ruling]:
    rulings = []
    for own, outcome in zip(expected, outcomes, strict=True):
        comparison = compared(own, outcome, tight)
        if not tight and not comparison.problem:
            comparison = replace(comparison, problem=stray_row(comparison.served, own, expected))
        rulings.append(Ruling(comparison, allowed, tight))
    return rulings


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


@dataclass
class Judge:
    codec: Codec
    # The reference; or, for a lossy artifact, that artifact.
    oracle: Runner
    tolerances: Tolerances
    outputs: Sequence[Port]
    tight_alone: bool = True
    tight_merged: bool = True
    # The largest share of a tolerance that any response has used, after its second look.
    _closest: float = 1 / 3

    def expect(self, inputs: Arrays) -> Expectation:
        outcome = attempt(lambda: self.oracle.run(inputs))
        if isinstance(outcome, RequestFailed):
            raise OracleFailed(str(outcome))
        significant = self.codec.significant(inputs)
        # An oracle may be the model under test, so its outputs are held to the right form too.
        blank = {port.name: _blank(port, significant, outcome) for port in self.outputs}
        codec = compare(Expectation(blank, significant, self.codec.server_pads), outcome, False)
        if codec.problem and not (codec.served and _only_under_padding(codec.served, significant)):
            raise OracleFailed(codec.problem)
        return Expectation(outcome | codec.served, significant, self.codec.server_pads)

    def rule(
        self,
        requests: Sequence[Arrays],
        expected: Sequence[Expectation],
        outcomes: Sequence[Outcome],
    ) -> list[Ruling]:
        tight = self.tight_merged if len(requests) > 1 else self.tight_alone
        rulings = rule_on_round(expected, outcomes, self.tolerances.allowed, tight)
        return [self._second_look(*pair) for pair in zip(requests, rulings, strict=True)]

    def measure(self, subject: Runner, inputs: Arrays, allowed: Mapping[str, float]) -> Ruling:
        """An experiment for a diagnosis, at the tolerance of the failure that it explains."""
        outcome = attempt(lambda: subject.run(inputs))
        return rule_on_round([self.expect(inputs)], [outcome], allowed, self.tight_alone)[0]

    def _second_look(self, inputs: Arrays, ruling: Ruling) -> Ruling:
        """Measuring is slow, so it is kept for responses that would set the margin or verdict."""
        if ruling.ratio <= self._closest or self._closest > 1:
            return ruling
        comparison = ruling.comparison
        if comparison.ratio(self.tolerances.ceilings) <= 1:
            rows = sorted({int(np.argmax(errors)) for errors in comparison.row_errors.values()})
            ruling = replace(ruling, allowed=self.tolerances.allowed_for(take_rows(inputs, rows)))
        self._closest = max(self._closest, ruling.ratio)
        return ruling
