"""From a failed tensor request to a stage, a trigger, a module and a small case."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from tritonproof.core.artifact import Artifact
from tritonproof.core.constants import Constant
from tritonproof.core.results import Diagnosis
from tritonproof.core.rounds import Round, RunnerSender
from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.errors import InputError, ModelError, RequestFailed
from tritonproof.reports.wording import counted
from tritonproof.tasks.codec import Codec
from tritonproof.tensors import Arrays, row_count, take_rows
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.diagnosis import modules
from tritonproof.validation.diagnosis.boxes import with_box_mistakes
from tritonproof.validation.diagnosis.columns import column_hints
from tritonproof.validation.diagnosis.edits import EditDiagnosis, exclusion_hints
from tritonproof.validation.diagnosis.ensembles import EnsembleDiagnosis
from tritonproof.validation.diagnosis.finishing import finishing_hints
from tritonproof.validation.diagnosis.inner_values import ModelRun
from tritonproof.validation.diagnosis.investigation import Explanation, Investigation
from tritonproof.validation.diagnosis.patterns import find_swap, precision_hints, value_hints
from tritonproof.validation.diagnosis.triggers import describe_trigger, limit_hints
from tritonproof.validation.request_log import Observation, RequestLog
from tritonproof.validation.saved_case import CONCURRENT_TRIES
from tritonproof.validation.tensors.artifact import OpenArtifact
from tritonproof.validation.tensors.comparator import TensorComparator, TensorComparison
from tritonproof.validation.tensors.outputs import compare_outputs
from tritonproof.validation.tensors.pictures import failing_picture
from tritonproof.validation.tensors.session import TensorSession

_TRIES_FOR_EACH_INSTANCE = 6
_SHOWN_REQUESTS = 3


class TensorInvestigation(Investigation):
    """Runs its experiments at the tolerances of the failure that they explain."""

    comparator: TensorComparator

    def __init__(self, log: RequestLog, session: TensorSession) -> None:
        assert log.failure
        self._failed = cast(TensorComparison, log.failure.comparison)
        self._session = session
        self._trigger_constants: Sequence[Constant] = ()
        self._codec = session.comparator.codec
        super().__init__(log, session.client, self._failed.standard, session.deployment.reset)

    def explain(self) -> Explanation:
        if blamed := self._blame_reference():
            return blamed
        diagnosis, rounds = super().explain()
        if ensemble := self._session.connection.ensemble():
            steps = EnsembleDiagnosis(
                self._session, self.comparator, ensemble, self.cause.kind == "error"
            )
            diagnosis = steps.added_to(diagnosis, rounds[-1], self._trigger_constants)
        diagnosis = with_box_mistakes(diagnosis, self._failed, self.log, self._session)
        hints = [
            *value_hints(self._failed),
            *column_hints(self._failed, self._session),
            *finishing_hints(self._failed, self._session),
            *(list(exclusion_hints(self.log)) or limit_hints(self.log.observations)),
            *precision_hints(self._session, self.log, self._failed.tolerances),
        ]
        if len(rounds) == len(rounds[0].requests) == 1:
            diagnosis = replace(diagnosis, input=self._codec.described(rounds[0].requests[0]))
        diagnosis = replace(diagnosis, picture=failing_picture(self._failed, self._session))
        return self._with_swap(diagnosis).hinting(*hints), rounds

    def requests_were_merged(self) -> bool:
        return bool(self._session.connection.merged_requests())

    def describe_past(self, earlier: Sequence[Round]) -> str:
        past = [self._codec.traits(each) for round in earlier for each in round.requests]
        own = self._failed.traits
        is_alike = all((each.rows, each.length) == (own.rows, own.length) for each in past)
        if is_alike or len(past) > _SHOWN_REQUESTS:
            return ""
        if any(each.rows != own.rows for each in past):
            sizes = [counted(each.rows, "row") for each in (*past, own)]
        else:
            sizes = [f"{each.length:,} {each.unit}" for each in (*past, own)]
        return f" of other sizes ({', then '.join(sizes[:-1])}, before this one of {sizes[-1]})"

    def blame_files(self) -> Explanation | None:
        artifact = self._session.artifact
        if not (artifact and self._is_wrong(runner := artifact.as_served)):
            return None
        label = artifact.file.label
        trigger, inputs = self._shrink(runner)
        reason = (
            f"{artifact.file.runtime} in process shows the error too, on {label} with no server."
        )
        found = Diagnosis("export", reason, trigger=trigger)
        rounds = [Round([inputs])]
        for rival in artifact.file.rivals():
            if self._passes_in_process(rival, artifact):
                reason = f"The config serves {label}, but it is {rival.label} that matches."
                return replace(found, stage="config", reason=reason), rounds
        if unoptimised := artifact.file.unoptimised():
            plain_file, advice = unoptimised
            if self._passes_in_process(plain_file, artifact):
                found = found.hinting(advice)
        if self._session.run.model_reference and not self._session.precision.quantised:
            found = self._with_layers(found, artifact, inputs)
        return found, rounds

    def blame_instances(self) -> Explanation | None:
        count = self._session.connection.config.instances
        if count < 2:
            return None
        # One at a time, so that no two are merged. Idle instances take turns.
        request = self._failed.request
        round = Round([request] * _TRIES_FOR_EACH_INSTANCE * count)
        comparisons = self.comparator.compare(round, self.client.send(round))
        errors = [0.0 if each.passed else each.worst.error for each in comparisons]
        answers = Counter(float(f"{error:.3g}") for error in errors)
        # Dropout would give a new answer every time, and stale state would settle on one.
        if not 1 < len(answers) <= count or min(answers.values()) < 2:
            return None
        reason = f"Its {count} instances differ: one request got {len(answers)} distinct answers."
        trigger = "It depends on which instance answers."
        return Diagnosis("serving", reason, trigger=trigger), [round]

    def blame_server(self) -> Explanation:
        artifact = self._session.artifact
        trigger, inputs = self._shrink(self._session.client)
        if artifact:
            reason = f"{artifact.file.label} is right in process; the error arises around it."
            lowered = artifact.file.as_server_computes()
            if lowered and not self._passes_in_process(lowered[0], artifact):
                reason = lowered[1]
        elif self._session.connection.signature.has_steps:
            return self._blame_state(trigger, inputs)
        else:
            reason = "No file of the model can be run in process, to tell export from serving."
        stage = "serving" if artifact else "unknown"
        return Diagnosis(stage, reason, trigger=trigger), [Round([inputs])]

    def _blame_state(self, trigger: str, inputs: Arrays) -> Explanation:
        first_step = {name: array[:, :1] for name, array in inputs.items()}
        varies = self._varies(self._session.client)
        if varies:
            trigger = "The same sequences give different outputs from one time to the next."
        if not self.passes(self.client, Round([first_step])):
            found = Diagnosis("unknown", "The first step of a sequence is wrong already.")
            if varies:
                found = found.hinting("Check that the state is reset when a sequence starts.")
        elif self._session.connection.config.states:
            reason = "A sequence's first step is right, so look at the `state` entries."
            found = Diagnosis("config", reason)
        else:
            found = Diagnosis(
                "serving", "A sequence's first step is right, so its state goes wrong."
            )
        return replace(found, trigger=trigger), [Round([inputs])]

    def _blame_reference(self) -> Explanation | None:
        """A reference that is a server may be the side that is wrong now and then."""
        session = self._session
        if session.run.model_reference or self._failed.answer is None:
            return None
        round = Round([self._failed.request] * CONCURRENT_TRIES)
        again = RunnerSender(session.calibration.reference.uncached).send(round)
        # A quantised model's own comparator has another baseline than the reference.
        comparator = (
            session.calibration.comparator if session.precision.quantised else self.comparator
        )
        if all(each.passed for each in comparator.compare(round, again)):
            return None
        reason = "The reference is not repeatable: asked again, it gave another answer."
        return Diagnosis("reference", reason), [self.failure.alone]

    def _is_wrong(self, runner: Runner) -> bool:
        # In process, the same fault has other words.
        round = self.failure.alone
        comparisons = self.comparator.compare(round, RunnerSender(runner).send(round))
        kinds = {each.worst.cause.kind for each in comparisons if not each.passed}
        if self.cause.kind == "error":
            return "error" in kinds or "shape" in kinds
        return bool(kinds) or self._varies(runner)

    def _passes_in_process(self, file: Artifact, like: OpenArtifact) -> bool:
        with suppress(ModelError, InputError):
            return not self._is_wrong(like.other_as_served(file, self._session.run.name_map))
        return False

    def _varies(self, runner: Runner) -> bool:
        # This batch is large enough for randomness to show in it every time.
        typical = self._session.plan.together
        with suppress(RequestFailed):
            expected = self.comparator.expect(typical)
            once = compare_outputs(expected, runner.run(typical))
            again = compare_outputs(replace(expected, outputs=once.served), runner.run(typical))
            return not once.problem and again.ratio(self._failed.tolerances) > 1
        return False

    def _shrink(self, runner: Runner) -> tuple[str, Arrays]:
        """Return the trigger, and the smallest input that still fails."""
        if self._varies(runner):
            trigger = "The same input gives different outputs, as with dropout left on."
            return trigger, self._session.plan.together
        concurrent = self.failure.round.concurrent
        seen = [each for each in self.log.observations if concurrent or not each.concurrent]
        # Stay clear of the tolerance, so that the saved case fails on another day too.
        clear = max(1, min(2, self._failed.worst.ratio / 2))

        def fails(inputs: Arrays) -> bool:
            round = Round([inputs])
            try:
                [comparison] = self.comparator.compare(round, RunnerSender(runner).send(round))
            except ReferenceFailed:
                # The reference does not take this cut of the input, so it shows nothing.
                return False
            is_served = runner is self._session.client
            if is_served and not (comparison.passed or comparison.fails_by(self.cause)):
                return False
            # Every experiment is an observation too, which pins thresholds down exactly.
            seen.append(Observation.of("shrinking", comparison))
            return comparison.worst.ratio > clear

        inputs = _smallest_failing(self._failed.request, self._codec, fails)
        constants = self._session.run.constants
        if of_edits := EditDiagnosis(self.log, constants, fails).trigger():
            self._trigger_constants = of_edits.constants
            return of_edits.words, inputs
        return describe_trigger(seen, self._codec.culprit(inputs), constants), inputs

    def _with_layers(self, found: Diagnosis, artifact: OpenArtifact, inputs: Arrays) -> Diagnosis:
        session = self._session
        values = artifact.file.inner_values()
        if values is None:
            return found
        expected = self.comparator.expect(inputs)
        own = ModelRun.of(self._codec, session.run.reference.source, inputs).inputs
        if artifact.runner.binding is session.binding and own is not inputs:
            # The graph does its own preprocessing, so the model's inputs are not the graph's.
            return found

        def still_fails(outputs: Arrays) -> bool:
            given = FunctionRunner(lambda inputs: artifact.runner.complete(inputs, outputs))
            served = artifact.adapt(given).run(inputs)
            return compare_outputs(expected, served).ratio(self._failed.tolerances) > 1

        failing = modules.FailingInput(
            values, artifact.runner.binding, own, expected.significant, still_fails
        )
        layers = modules.trace_layers(failing, session.run.reference.source, session.precision)
        table = tuple(layer.to_dict() for layer in layers)
        return replace(found, module=modules.first_wrong(layers), layers=table)

    def _with_swap(self, found: Diagnosis) -> Diagnosis:
        session = self._session
        swap = find_swap(self._failed, session.calibration.reference.uncached)
        if swap is None:
            return found
        side, *names = swap
        hint = f"The {side} {' and '.join(names)} are swapped."
        name_map = session.run.name_map
        if set(names) & {*name_map, *name_map.values()}:
            return replace(found, stage="config").hinting(f"{hint} Check the name map.")
        if session.connection.config.is_ensemble and found.stage != "export":
            return replace(found, stage="config").hinting(
                f"{hint} Check the steps of the ensemble."
            )
        return found.hinting(hint)


def _smallest_failing(inputs: Arrays, codec: Codec, fails: Callable[[Arrays], bool]) -> Arrays:
    """Return a smaller batch that still fails: first fewer rows, and then shorter ones."""

    def rows(start: int, stop: int) -> Arrays:
        return codec.capacity.fill(take_rows(inputs, list(range(start, stop))))

    count = row_count(inputs)
    stop = bisect_left(range(count), True, lo=1, key=lambda end: fails(rows(0, end)))
    kept = bisect_left(range(stop), True, lo=1, key=lambda size: fails(rows(stop - size, stop)))
    return codec.shrink(rows(stop - kept, stop), fails)
