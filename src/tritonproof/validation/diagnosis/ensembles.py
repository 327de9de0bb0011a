"""Add the wrong step of an ensemble to a diagnosis, with its mistake in the user's terms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from tritonproof.core.constants import Constant
from tritonproof.core.ensemble import Ensemble, Trace
from tritonproof.core.results import Diagnosis
from tritonproof.core.rounds import Round
from tritonproof.tensors import Arrays
from tritonproof.threads import in_background
from tritonproof.validation.diagnosis.inner_values import ModelRun, ModelValues, OtherEnsembleValues
from tritonproof.validation.diagnosis.steps import StepSearch, WrongStep
from tritonproof.validation.saved_case import CONCURRENT_TRIES
from tritonproof.validation.tensors.comparator import TensorComparator, TensorComparison
from tritonproof.validation.tensors.declarations import as_declared
from tritonproof.validation.tensors.outputs import compare_outputs
from tritonproof.validation.tensors.session import TensorSession

# An error inside counts as the cause if it is at least this share of the one that came out.
_TELLING_SHARE = 1 / 20


@dataclass(frozen=True)
class EnsembleDiagnosis:
    """Sends a failing round through the steps one by one."""

    session: TensorSession
    comparator: TensorComparator
    ensemble: Ensemble
    # Whether the fault is an error, and not a wrong answer.
    is_error: bool

    def added_to(self, found: Diagnosis, round: Round, constants: Sequence[Constant]) -> Diagnosis:
        """Return the diagnosis with its step, if the round fails in the same way step by step.

        `constants` are those that the trigger comes from.
        """
        wrong = next(self._wrong_steps(round), None)
        if wrong is None:
            return found
        artifact = self.session.artifact
        name = wrong.step.name
        holds_file = artifact and (artifact.file.whole or artifact.file.model == name)
        is_export = found.stage == "export" and holds_file
        if is_export or found.stage == "config" or round.concurrent:
            found = replace(found, step=name)
            return found.hinting(wrong.sentence) if wrong.mistake else found
        if not (wrong.is_certain or self.is_error) and (holder := self._step_with(constants)):
            reason = (
                f"The step '{holder}' holds that constant. What passes between the steps could "
                "not be checked."
            )
            return Diagnosis("unknown", reason, trigger=found.trigger, step=holder)
        stage = "serving" if wrong.step.is_script or holds_file else "export"
        stage = stage if wrong.is_certain else "unknown"
        return Diagnosis(stage, wrong.sentence, trigger=found.trigger, step=name)

    def _step_with(self, constants: Sequence[Constant]) -> str | None:
        """Return the step whose files hold these constants, if only one does."""
        folders = {each.file.partition("/")[0] for each in constants}
        holders = folders & {step.name for step in self.ensemble.steps}
        return holders.pop() if len(holders) == 1 else None

    def _wrong_steps(self, round: Round) -> Iterator[WrongStep]:
        binding = self.session.binding
        calls = [partial(self.ensemble.trace, binding.outgoing(each)) for each in round.requests]
        for _ in range(CONCURRENT_TRIES):
            waits = list(map(in_background, calls)) if round.concurrent else calls
            traces = [wait() for wait in waits]
            outcomes = [each.error or self._outputs(each) for each in traces]
            for trace, seen in zip(traces, self.comparator.compare(round, outcomes), strict=True):
                is_same_kind = (
                    not seen.passed and (seen.worst.cause.kind == "error") == self.is_error
                )
                if is_same_kind and (wrong := self._search(trace, cast(TensorComparison, seen))):
                    yield wrong

    def _outputs(self, trace: Trace) -> Arrays:
        binding = self.session.binding
        return binding.incoming(as_declared(trace.tensors, binding.signature))

    def _search(self, trace: Trace, failed: TensorComparison) -> WrongStep | None:
        session = self.session
        binding = session.binding
        threshold = self._threshold(failed)
        judge: ModelValues | OtherEnsembleValues
        if source := session.run.model_reference:
            run = ModelRun.of(self.comparator.codec, source, failed.request)
            judge = ModelValues(self.comparator.codec, source, failed.request, run, threshold)
        else:
            judge = OtherEnsembleValues(
                self._reference_tensors(binding.outgoing(failed.request)), threshold
            )
        outputs = [binding.outputs[name].name for name in self._wrong_outputs(failed, trace)]
        return StepSearch(self.ensemble, trace, judge).find(outputs)

    def _reference_tensors(self, request: Arrays) -> Arrays:
        """Return what passes between the steps of a reference that is an ensemble too."""
        other = self.session.run.reference.source.served_model()
        ensemble = other.ensemble() if other else None
        return ensemble.trace(request).tensors if ensemble else {}

    def _wrong_outputs(self, failed: TensorComparison, trace: Trace) -> Iterator[str]:
        served = self._outputs(trace)
        expected = failed.expected
        binding = self.session.binding
        for name in binding.outputs:
            names = binding.derived if name in binding.derived else {name}
            own = {n: a for n, a in expected.outputs.items() if n.partition(" (")[0] in names}
            if compare_outputs(replace(expected, outputs=own), served).ratio(failed.tolerances) > 1:
                yield name

    def _threshold(self, failed: TensorComparison) -> float:
        precision = self.session.precision
        worst = failed.worst
        scale = failed.tolerances.rounding.get(worst.part)
        share = worst.error / scale.scale if scale and scale.scale else np.inf
        return float(np.clip(share * _TELLING_SHARE, 4 * precision.floor, precision.ceiling / 2))
