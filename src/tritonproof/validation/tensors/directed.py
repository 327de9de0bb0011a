"""Probes that are aimed by looking inside the reference and the exported file."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.core.reference import Aim
from tritonproof.core.results import CheckResult, Unaccounted
from tritonproof.core.rounds import in_turn
from tritonproof.errors import ModelError
from tritonproof.reports.wording import counted
from tritonproof.tasks.codec import Codec, InputSpace
from tritonproof.tensors import Arrays
from tritonproof.validation.checks import CheckContext, ProbeCheck
from tritonproof.validation.run import Run
from tritonproof.validation.tensors.weights import WeightAudit, audit_weights

_STEERED_LENGTH = 16
_MAX_AIMED_WEIGHTS = 8
_ROWS_IN_A_PROBE = 16


@dataclass
class WeightsCheck(ProbeCheck):
    """Sends the probes that the audit asked for. Only a differing output fails the model."""

    audit: WeightAudit

    def run(self, context: CheckContext) -> CheckResult:
        audit = self.audit
        about = f"{audit.found} of the reference's {counted(audit.total, 'weight')} are in the file"
        if not audit.changed:
            if not audit.found:
                return CheckResult(self.name, "skipped", "no weight could be matched by value")
            return CheckResult(self.name, "pass", f"{about}, with the same values", audit.found)
        differ = ", ".join(each.module for each in audit.changed[:3])
        if len(audit.changed) > 3:
            differ += " and more"
        about = f"{about}; probes were aimed at those that differ, in {differ}"
        result = context.compare_rounds(self.name, about, self.rounds)
        if context.log.failure:
            return replace(result, notes=(f"The file's weights differ in {differ}.",))
        if context.session.precision.quantised:
            # Calibration may clip weights on purpose, and the quality check judges that.
            return result
        why = f"the file has others than the reference in {differ}, and no probe shows it"
        return replace(result, unaccounted=(Unaccounted("weights", why),))


def directed_checks(run: Run, codec: Codec, audit: WeightAudit | None) -> Iterator[ProbeCheck]:
    """Yield the `extremes` and `weights` checks, where the reference and the file allow them."""
    standard = run.standard
    # A space of their own, so that these draws leave no gap in the sweep of the vocabulary.
    space = codec.space(standard.random("aimed"))
    modules = run.reference.source.inspect_modules()
    bounds = space.bounds
    if modules is None or bounds is None:
        return

    def draw(rows: int) -> Arrays:
        return space.batch(rows, _STEERED_LENGTH)

    def steer(aims: Sequence[Aim]) -> list[Arrays]:
        def search(_: Arrays) -> Arrays:
            # The module may be anyone's code, and need not have gradients or take these rows.
            with suppress(Exception):
                return modules.steered_rows(draw, bounds, aims, standard.random("steering"))
            return {}

        key = ["steered", [vars(aim) for aim in aims], standard.seed, repr(bounds)]
        # A sample of the space stands for its shapes and limits in the cache's key.
        sample = codec.space(np.random.default_rng(0)).batch(1, _STEERED_LENGTH)
        rows = run.reference.remembering(search, key).run(sample)
        return codec.capacity.batches(rows, _ROWS_IN_A_PROBE) if rows else []

    extremes = steer(())
    about = "inputs that were steered to the extremes of the layers' activations"
    about = about if extremes else "no layer can be steered"
    yield ProbeCheck(CheckName.EXTREMES, about, in_turn(extremes))
    if audit:
        requests = list(_table_probes(audit, space))
        if aims := list(_aims(audit)):
            requests += steer(aims)
        yield WeightsCheck(CheckName.WEIGHTS, "", in_turn(requests), audit)


def audit_of(run: Run, codec: Codec) -> WeightAudit | None:
    """Audit the weights in the model's files, if both sides show theirs and probes can be aimed."""
    modules = run.reference.source.inspect_modules()
    if not (modules and run.files) or codec.space(np.random.default_rng(0)).bounds is None:
        return None
    # A file that cannot be read is for the load check to report.
    with suppress(ModelError, OSError, ValueError):
        artifacts = run.files.artifacts(run.files.version)
        stored = [weights for each in artifacts if (weights := each.weights()) is not None]
        if not stored:
            return None
        rounding = run.standard.precision().epsilon
        audit = audit_weights(modules.weights(), chain.from_iterable(stored), rounding)
        # A script may treat any id in its own way, and a running server may hold other files.
        is_what_runs = all(each.whole for each in artifacts) and run.files.are_served
        return audit if is_what_runs else replace(audit, intact_tables=frozenset())
    return None


def _table_probes(audit: WeightAudit, space: InputSpace) -> Iterator[Arrays]:
    for table in (each for each in audit.changed if each.is_table):
        rows = [row for row, _ in table.places]
        yield from (probe.inputs for probe in space.table_probes(table.row_count, rows))


def _aims(audit: WeightAudit) -> Iterator[Aim]:
    """A changed weight shows when its input is large, and its unit is not switched off."""
    for weight in [each for each in audit.changed if not each.is_table][:_MAX_AIMED_WEIGHTS]:
        for unit, source in weight.places[:2]:
            for sign in (1, -1):
                yield Aim(weight.module, sign, unit)
                yield Aim(weight.module, sign, source, entering=True)
