"""Add the wrong step of an ensemble to a diagnosis, with its mistake in the user's terms."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from tritonproof.errors import RequestFailed
from tritonproof.models.black_boxes.deployed import DeployedBox
from tritonproof.reports.results import Diagnosis
from tritonproof.tensors import Arrays
from tritonproof.triton.ensembles import Ensemble, Trace
from tritonproof.triton.threads import in_background
from tritonproof.validation.deployment import Round
from tritonproof.validation.diagnosis.inner_values import ModelRun, ModelValues, TwinValues
from tritonproof.validation.diagnosis.steps import StepSearch, WrongStep
from tritonproof.validation.saved_case import CONCURRENT_TRIES
from tritonproof.validation.tensors.comparator import TensorComparator, TensorComparison
from tritonproof.validation.tensors.outputs import compare_outputs

if TYPE_CHECKING:
    from tritonproof.validation.tensors.session import TensorSession

# An error inside counts as the cause if it is at least this share of the one that came out.
_TELLING_SHARE = 1 / 20


@dataclass(frozen=True)
class EnsembleDiagnosis:
    """Sends a failing round through the steps one by one."""

    session: "TensorSession"
    comparator: TensorComparator
    ensemble: Ensemble

    def added_to(self, found: Diagnosis, round: Round) -> Diagnosis:
        """Return the diagnosis with its step, if the round fails in the same way step by step."""
        wrong = next(self._wrong_steps(round), None)
        if wrong is None:
            return found
        artifact = self.session.artifact
        holds_file = artifact and (artifact.file.whole or artifact.file.folder.name == wrong.name)
        is_export = found.stage == "export" and holds_file
        if is_export or found.stage == "config" or round.concurrent:
            return replace(found, step=wrong.name).hinting(*[wrong.sentence] * bool(wrong.mistake))
        stage = "serving" if wrong.is_script or holds_file else "export"
        stage = stage if wrong.is_certain else "unknown"
        return Diagnosis(stage, wrong.sentence, trigger=found.trigger, step=wrong.name)

    def _wrong_steps(self, round: Round) -> Iterator[WrongStep]:
        binding = self.session.setup.binding
        calls = [partial(self.ensemble.trace, binding.outgoing(each)) for each in round.requests]
        for _ in range(CONCURRENT_TRIES):
            waits = list(map(in_background, calls)) if round.concurrent else calls
            traces = [wait() for wait in waits]
            outcomes = [each.error or binding.incoming(each.tensors) for each in traces]
            for trace, seen in zip(traces, self.comparator.compare(round, outcomes), strict=True):
                wrong = None if seen.passed else self._search(trace, cast(TensorComparison, seen))
                yield from [wrong] if wrong else []

    def _search(self, trace: Trace, failed: TensorComparison) -> WrongStep | None:
        session = self.session
        binding = session.setup.binding
        threshold = self._threshold(failed)
        box = session.task.black_box
        judge: ModelValues | TwinValues
        if box is None:
            source = session.reference.source
            run = ModelRun.of(self.comparator.codec, source, failed.request)
            judge = ModelValues(self.comparator.codec, source, failed.request, run, threshold)
        else:
            judge = TwinValues(self._twin_tensors(binding.outgoing(failed.request)), threshold)
        outputs = [binding.outputs[name].name for name in self._wrong_outputs(failed, trace)]
        return StepSearch(self.ensemble, trace, judge).find(outputs)

    def _twin_tensors(self, request: Arrays) -> Arrays:
        box = self.session.task.black_box
        twin = Ensemble.of(box.model) if isinstance(box, DeployedBox) else None
        with suppress(RequestFailed):
            return twin.trace(request).tensors if twin else {}
        return {}

    def _wrong_outputs(self, failed: TensorComparison, trace: Trace) -> Iterator[str]:
        served = self.session.setup.binding.incoming(trace.tensors)
        expected = failed.expected
        for name in self.session.setup.binding.outputs:
            own = {n: a for n, a in expected.outputs.items() if n.partition(" (")[0] == name}
            if compare_outputs(replace(expected, outputs=own), served).ratio(failed.tolerances) > 1:
                yield name

    def _threshold(self, failed: TensorComparison) -> float:
        precision = self.session.precision
        worst = failed.worst
        scale = failed.tolerances.rounding.get(worst.part)
        share = worst.error / scale.scale if scale and scale.scale else np.inf
        return float(np.clip(share * _TELLING_SHARE, 4 * precision.floor, precision.ceiling / 2))
