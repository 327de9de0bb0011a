"""From a failed request to a stage, a trigger and a small case."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tritonproof.errors import InputError, ModelError, RequestFailed
from tritonproof.model_repository.onnx_graph import read_facts
from tritonproof.reports.report import Json
from tritonproof.reports.wording import counted
from tritonproof.runners import Runner
from tritonproof.runners.binding import BoundRunner
from tritonproof.tasks.base import TensorTask
from tritonproof.tensors import Arrays
from tritonproof.triton.model import ensemble_steps
from tritonproof.validation.artifact import NO_OPTIMISATION, Artifact
from tritonproof.validation.comparison import compare
from tritonproof.validation.diagnosis import modules, shrinking
from tritonproof.validation.diagnosis.swaps import find_swap
from tritonproof.validation.diagnosis.triggers import describe_trigger
from tritonproof.validation.judge import Ruling
from tritonproof.validation.reference import Reference
from tritonproof.validation.stages import StageRuling
from tritonproof.validation.trial import Failure, Round, Trial


@dataclass(frozen=True)
class Diagnosis:
    stage: str
    reason: str
    trigger: str | None = None
    hints: tuple[str, ...] = ()
    layers: Sequence[modules.Layer] = ()
    # The requests that show the failure. The last round is the one that goes wrong.
    rounds: Sequence[Round] = field(default=(), repr=False)
    # In a pipeline: the number and the model of the first stage that is wrong.
    pipeline_stage: int | None = None
    stage_model: str | None = None

    def in_stage(self, wrong: StageRuling) -> "Diagnosis":
        return replace(self, pipeline_stage=wrong.number, stage_model=wrong.model)

    def to_dict(self) -> Json:
        return {
            "stage": self.stage,
            "reason": self.reason,
            "trigger": self.trigger,
            "hints": list(self.hints),
            "pipeline_stage": self.pipeline_stage,
            "stage_model": self.stage_model,
            "module": modules.first_wrong(list(self.layers)),
            "layers": [
                vars(layer) | {"ratio": layer.ratio, "passed": layer.ratio <= 1}
                for layer in self.layers
            ],
        }


@dataclass(frozen=True)
class Investigation:
    failure: Failure
    trial: Trial
    task: TensorTask
    reference: Reference
    name_map: Mapping[str, str]
    precision: str
    artifact: tuple[Artifact, BoundRunner] | None
    reset: Callable[[], bool]
    merged: bool
    # A batch that is large enough for randomness to show in it every time.
    typical: Arrays

    def diagnose(self) -> Diagnosis:
        if self.artifact and self._is_wrong(self._adapted(self.artifact[1])):
            diagnosis = self._blame_artifact(*self.artifact)
        elif self.failure.concurrent:
            diagnosis = self._blame_concurrency()
        else:
            diagnosis = self._blame_server()
        return self._with_hints(diagnosis)

    def _is_wrong(self, subject: Runner) -> bool:
        return not self._measure(subject).passed or self._varies(subject)

    def _blame_artifact(self, artifact: Artifact, bound: BoundRunner) -> Diagnosis:
        subject = self._adapted(bound)
        trigger, inputs = self._shrink(subject)
        found = Diagnosis(
            "export",
            f"ONNX Runtime in process shows the error too, on {artifact.label} with no server.",
            trigger,
            rounds=[[inputs]],
        )
        for rival in artifact.rivals():
            if self._passes_in_process(rival):
                reason = (
                    f"The config serves {artifact.label}, but it is {rival.label} that matches."
                )
                return replace(found, stage="config", reason=reason)
        if self._passes_in_process(artifact, NO_OPTIMISATION):
            hint = (
                "It is right with ONNX Runtime's graph optimisations off. "
                "Set optimization.graph.level to 2 in the config, or change the runtime's version."
            )
            found = replace(found, hints=(hint,))
        if self.precision == "int8" or subject is not bound:
            return found
        expected = self.trial.judge.expect(inputs)

        def still_fails(outputs: Arrays) -> bool:
            return compare(expected, outputs).ratio(self.failure.ruling.allowed) > 1

        tapping = modules.Tapping(
            artifact, bound.binding, inputs, expected.significant, still_fails
        )
        rule = self.trial.judge.tolerances.rule
        return replace(found, layers=modules.trace_layers(tapping, self.reference, rule))

    def _blame_concurrency(self) -> Diagnosis:
        when = "requests are merged" if self.merged else "requests are in flight together"
        return Diagnosis(
            "serving",
            "The same requests are answered rightly one at a time."
            if self._measure(self.trial.served).passed
            else self._server_reason(),
            f"Only when {when}.",
            rounds=[shrinking.shrink_round(self.failure, self.trial)],
        )

    def _blame_server(self) -> Diagnosis:
        earlier = shrinking.needed_history(self.failure, self.trial, self.reset)
        stateful = "The answer to one input depends on when it is asked."
        if earlier is None:
            trigger = "Only now and then: the same requests passed when they were sent again."
            rounds = [*self.failure.earlier, self.failure.round]
            return Diagnosis("serving", stateful, trigger, rounds=rounds)
        if earlier:
            trigger = (
                f"Only after {counted(sum(map(len, earlier)), 'earlier request')}. "
                "The same input passes alone."
            )
            return Diagnosis("serving", stateful, trigger, rounds=[*earlier, self.failure.round])
        trigger, inputs = self._shrink(self.trial.served)
        stage = "serving" if self.artifact else "unknown"
        return Diagnosis(stage, self._server_reason(), trigger, rounds=[[inputs]])

    def _server_reason(self) -> str:
        if self.artifact is None:
            return "There is no ONNX file at hand to run in process, to tell export from serving."
        return f"{self.artifact[0].label} is right in process; the error arises around it."

    def _shrink(self, subject: Runner) -> tuple[str, Arrays]:
        judge = self.trial.judge
        if self._varies(subject):
            return "The same input gives different outputs, as with dropout left on.", self.typical
        shrunk = shrinking.shrink_input(self.failure, subject, judge)
        seen = [
            each
            for each in self.trial.observations
            if not each.concurrent or self.failure.concurrent
        ]
        culprit = judge.codec.culprit(shrunk.inputs)
        return describe_trigger([*seen, *shrunk.observations], culprit), shrunk.inputs

    def _varies(self, subject: Runner) -> bool:
        with suppress(RequestFailed):
            first, second = (subject.run(self.typical) for _ in range(2))
            expected = self.trial.judge.expect(self.typical)
            once = compare(expected, first)
            again = compare(replace(expected, outputs=once.served), second)
            return not once.problem and again.ratio(self.failure.ruling.allowed) > 1
        return False

    def _with_hints(self, diagnosis: Diagnosis) -> Diagnosis:
        judge, served = self.trial.judge, self.trial.served
        hints, stage = list(diagnosis.hints), diagnosis.stage
        if swap := find_swap(self.failure, judge, judge.codec.adapt(self.reference.uncached())):
            side, *names = swap
            hints.append(f"The {side} {' and '.join(names)} are swapped.")
            mapped = set(names) & {*self.name_map, *self.name_map.values()}
            if mapped or (ensemble_steps(served.model.config) and stage != "export"):
                stage = "config"
                hints[-1] += f" Check the {'name map' if mapped else 'steps of the ensemble'}."
        if self.artifact and self.precision == "fp32":
            lower = read_facts(self.artifact[0].path).precision
            if lower != "fp32":
                hints.append(
                    f"The graph holds {lower} weights. If so meant, pass --precision {lower}."
                )
        return replace(diagnosis, stage=stage, hints=tuple(hints))

    def _passes_in_process(self, artifact: Artifact, level: int | None = None) -> bool:
        with suppress(ModelError, InputError):
            return not self._is_wrong(self._adapted(artifact.open(self.task, self.name_map, level)))
        return False

    def _adapted(self, runner: Runner) -> Runner:
        return self.trial.judge.codec.adapt(runner)

    def _measure(self, subject: Runner) -> Ruling:
        return self.trial.judge.measure(subject, self.failure.inputs, self.failure.ruling.allowed)
