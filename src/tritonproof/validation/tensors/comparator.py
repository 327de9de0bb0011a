"""Hold tensor responses to the reference, within tolerances that are measured on it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from tritonproof import progress
from tritonproof.core.binding import Port
from tritonproof.core.deployment import TensorOutcome
from tritonproof.core.rounds import Round
from tritonproof.core.runner import Runner
from tritonproof.errors import RequestFailed
from tritonproof.tasks.codec import Codec
from tritonproof.tasks.detection.boxes import POSITION
from tritonproof.tasks.detection.matching import with_neighbours
from tritonproof.tensors import Array, Arrays, is_text, take_rows
from tritonproof.validation.comparison import (
    Cause,
    Comparator,
    Comparison,
    Difference,
    ReferenceFailed,
    describe_failure,
)
from tritonproof.validation.tensors.blank import is_blank
from tritonproof.validation.tensors.outputs import (
    RESPONSE,
    Expectation,
    OutputErrors,
    compare_outputs,
    drift_problem,
    stray_row,
)
from tritonproof.validation.tensors.rounding import Meter
from tritonproof.validation.tolerances import DRAWS, Tolerances

# A response that uses more of its tolerance than this gets one that is measured on its own input.
_MEASURED_SHARE = 1 / 2
_LOOSE = "no tolerance applied, only shape, finiteness and mixed-up rows"
_DRIFTING = "each row is held to how far another batch moves it in the reference"
_APPROXIMATE = "inputs that are resampled are judged as quality"


@dataclass(frozen=True, kw_only=True)
class TensorComparison(Comparison):
    """A comparison, with what was expected and the means to repeat it."""

    expected: Expectation
    # Holds any response to the same baseline, at the very tolerances that were applied here.
    standard: "TensorComparator"

    @property
    def tolerances(self) -> Tolerances:
        return self.standard.tolerances


def output_errors(
    own: Expectation,
    outcome: TensorOutcome,
    everyone: Sequence[Expectation],
    exact: bool,
    drift: Mapping[str, float] = {},
) -> OutputErrors:
    """Measure one response. Unless `exact`, its rows may move as they do with their batch."""
    if isinstance(outcome, RequestFailed):
        return OutputErrors(problem=describe_failure(outcome), cause=Cause.of_error(outcome))
    errors = compare_outputs(own, outcome, exact_text=exact)
    if exact:
        return errors
    problem = errors.problem
    if everyone and not problem:
        problem = stray_row(errors.served, own, everyone, drift) or drift_problem(errors, drift)
    return OutputErrors(problem=problem, served=errors.served, cause=errors.cause)


@dataclass(frozen=True)
class TensorComparator(Comparator):
    """Compares each response with what the baseline gives for the same request."""

    codec: Codec
    # The form that the baseline's outputs must have. With None, any form is right.
    outputs: Sequence[Port] | None
    # The reference; or, for a quantised model, its own file.
    baseline: Runner
    tolerances: Tolerances
    # Without one, every response is held to `tolerances` as they are.
    meter: Meter | None
    # Another honest implementation of the reference. Where the two disagree, a row is undefined.
    second_opinion: Runner | None = None
    # Whether the numbers must match, for a request that is alone and for one that may be merged.
    exact_alone: bool = True
    exact_merged: bool = True
    # Where they need not: how far another batch moves each output of the baseline.
    drift: Mapping[str, float] = field(default_factory=dict)
    # What `prepared` has worked out, by the id of each request.
    known: Mapping[int, tuple[Arrays, Expectation | ReferenceFailed]] = field(default_factory=dict)

    def expect(self, inputs: Arrays) -> Expectation:
        """Return what the baseline gives, or raise ReferenceFailed if that is unusable."""
        found = self.known[id(inputs)][1] if id(inputs) in self.known else self._run(inputs)
        if isinstance(found, ReferenceFailed):
            raise found
        return found

    def defined_part(self, inputs: Arrays) -> Expectation:
        """Return what the baseline gives, with its undefined rows marked as not significant."""
        own = self.expect(inputs)
        *_, own = own, *self._with_near_ties(inputs, own)
        significant = np.zeros_like(own.significant)
        defined = self._defined_rows(inputs, own)
        significant[defined] = own.significant[defined]
        return replace(own, significant=significant)

    def prepared(self, requests: Sequence[Arrays]) -> "TensorComparator":
        distinct = {id(inputs): inputs for inputs in requests}
        known = {}
        title = "Running the reference"
        with progress.counting(title, len(distinct), "requests", announce=False) as advance:
            for key, inputs in distinct.items():
                known[key] = (inputs, self._run(inputs))
                advance(1)
        return replace(self, known=known)

    def accepts(self, request: Arrays) -> bool:
        with suppress(ReferenceFailed):
            return bool(self.expect(request))
        return False

    def compare(self, round: Round, outcomes: Sequence[TensorOutcome]) -> list[Comparison]:
        exact = self.exact_merged if round.concurrent else self.exact_alone
        expected = [self.expect(inputs) for inputs in round.requests]
        comparisons: list[Comparison] = []
        for inputs, own, outcome in zip(round.requests, expected, outcomes, strict=True):
            if self.codec.is_approximate(inputs):
                loose = self._compare(inputs, own, output_errors(own, outcome, (), False), False)
                comparisons.append(replace(loose, caveat=_APPROXIMATE, needs_quality=True))
            else:
                errors = output_errors(own, outcome, expected, exact, self.drift)
                # More of the reference's near-ties are looked for only while they could help.
                wider = self._with_near_ties(inputs, own)
                while (
                    errors.served
                    and errors.ratio(self.tolerances) > 1
                    and (more := next(wider, None))
                ):
                    own = more
                    errors = output_errors(own, outcome, expected, exact, self.drift)
                comparisons.append(self._compare(inputs, own, errors, exact))
        return comparisons

    def _run(self, inputs: Arrays) -> Expectation | ReferenceFailed:
        try:
            outputs = self.baseline.run(inputs)
        except RequestFailed as error:
            return ReferenceFailed(str(error))
        significant = self.codec.significant(inputs)
        pads = self.codec.server_pads
        # The baseline may be the model under test, so its outputs must have the right form too.
        blank = {port.name: _blank(port, significant, outputs) for port in self.outputs or ()}
        if self.outputs is None or POSITION in outputs:
            if any(array.shape[:1] != significant.shape[:1] for array in outputs.values()):
                return ReferenceFailed("its outputs do not have one row for each row of its inputs")
            # Held to itself, only a NaN is amiss. An infinity may be a mask.
            blank = outputs
        form = compare_outputs(Expectation(blank, significant, pads), outputs, exact_text=False)
        if form.problem and not (form.served and _only_under_padding(form.served, significant)):
            return ReferenceFailed(form.problem)
        return Expectation(outputs | form.served, significant, pads)

    def _with_near_ties(self, inputs: Arrays, own: Expectation) -> Iterator[Expectation]:
        """Yield the expectation with the baseline's boxes for ever more neighbouring requests."""
        answers: list[Arrays] = []
        with suppress(RequestFailed):
            for pair in self.codec.neighbours(inputs):
                answers += map(self.baseline.run, pair)
                if all(POSITION in each for each in answers):
                    yield replace(own, outputs=with_neighbours(own.outputs, answers))

    def _compare(
        self, inputs: Arrays, own: Expectation, errors: OutputErrors, exact: bool
    ) -> TensorComparison:
        answer = errors.served or None
        differences = errors.differences(self.tolerances)
        rows = list(range(len(own.significant)))
        defined = rows
        if exact and answer and not all(each.passed for each in differences):
            defined = self._defined_rows(inputs, own)
        if answer and defined != rows:
            errors = compare_outputs(own.rows(defined), take_rows(answer, defined))
            differences = errors.differences(self.tolerances)
        tolerances = self.tolerances
        if self.meter and self._needs_measuring(differences):
            tolerances = self._measured_on(inputs, defined, errors, self.meter)
            differences = errors.differences(tolerances)
        described = tuple(self._described(each, tolerances) for each in differences)
        return TensorComparison(
            inputs,
            answer,
            self.codec.traits(inputs),
            (described or (Difference(RESPONSE),)) if len(defined) > errors.undefined_rows else (),
            None if exact else _DRIFTING if self.drift else _LOOSE,
            undefined_rows=len(rows) - len(defined) + errors.undefined_rows,
            unknown_fields=errors.unknown_fields,
            is_blank=is_blank(own.outputs),
            expected=own,
            standard=replace(self, tolerances=tolerances, meter=None, known={}),
        )

    def _defined_rows(self, inputs: Arrays, own: Expectation) -> list[int]:
        """The rows on which a second implementation of the reference agrees with the first."""
        undefined = np.zeros(len(own.significant), bool)
        with suppress(RequestFailed):
            other = self.second_opinion.run(inputs) if self.second_opinion else {}
            errors = compare_outputs(own, other)
            for shares in errors.row_shares(self.tolerances):
                undefined |= shares > 1
            # Only text can differ in some rows and leave the response whole.
            if errors.problem and errors.served and any(map(is_text, other.values())):
                for row in range(len(undefined)):
                    alone = compare_outputs(own.rows([row]), take_rows(errors.served, [row]))
                    undefined[row] |= bool(alone.problem)
        return np.flatnonzero(~undefined).tolist()

    def _needs_measuring(self, differences: Sequence[Difference]) -> bool:
        """Some inputs magnify rounding. Measuring is slow, so it is done only where it matters."""
        return any(each.ratio > _MEASURED_SHARE for each in differences) and all(
            each.part != RESPONSE
            and self.tolerances.could_excuse(each.part, each.error, each.magnitude)
            for each in differences
        )

    def _measured_on(
        self, inputs: Arrays, rows: list[int], errors: OutputErrors, meter: Meter
    ) -> Tolerances:
        """Measure each output's worst row. Only if that excuses it are other failing rows tried."""
        worst = sorted({int(each.argmax()) for each in errors.row_shares(self.tolerances)})
        measured = meter.measure_rows(inputs, [rows[n] for n in worst], DRAWS)
        tolerances = self.tolerances.including(measured)
        failing = np.flatnonzero(np.max(errors.row_shares(tolerances), axis=0) > 1).tolist()
        if not failing or set(failing) & set(worst) or meter.whole_batch:
            return tolerances
        return tolerances.including(meter.measure_rows(inputs, [rows[n] for n in failing], DRAWS))

    def _described(self, difference: Difference, applied: Tolerances) -> Difference:
        """Add where the tolerance came from."""
        part = difference.part
        if part == RESPONSE:
            return difference
        usual = float(self.tolerances.curves[part].at(np.array(difference.magnitude)))
        if not difference.allowed > usual > 0:
            return replace(difference, reason=applied.reason(part, difference.allowed))
        reason = self.tolerances.reason(part, math.inf)
        return replace(difference, reason=reason, widened=difference.allowed / usual)


def _only_under_padding(outputs: Arrays, significant: Array) -> bool:
    """Whether all that is not finite is padding, where a reference may hold anything."""
    return all(np.isfinite(a[significant]).all() for a in outputs.values() if not is_text(a))


def _blank(port: Port, significant: Array, outputs: Arrays) -> Array:
    """The shape and type that an output must have. Sizes that the port leaves open are its own."""
    own = outputs[port.name].shape if port.name in outputs else ()
    sizes = dict(enumerate(own)) | dict(enumerate(significant.shape))
    shape = [n if isinstance(n, int) else sizes.get(axis, 0) for axis, n in enumerate(port.axes)]
    return np.zeros(shape, {"float": float, "integer": int, "text": str}[port.kind])
