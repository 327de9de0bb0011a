"""Opens the deployment and the session of a model that generates text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

import numpy as np

from tritonproof import progress
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed, did_you_mean
from tritonproof.precisions import PRECISIONS
from tritonproof.references.cache import CachedReference
from tritonproof.reports.results import Json
from tritonproof.reports.wording import brief
from tritonproof.runners.generation import DECODE_LOOP_FEATURES, Generation
from tritonproof.serving.launchers import OpenServer
from tritonproof.serving.server import Server
from tritonproof.tasks.generation.task import GenerationTask, PromptExample
from tritonproof.validation import golden
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.generation.deployment import GenerationDeployment
from tritonproof.validation.generation.reference import DECODE, PREFILL, GenerationReference
from tritonproof.validation.generation.session import GenerationSession
from tritonproof.validation.generation.text_only import TextFollower
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.tolerances import STEADY_SHARE, Tolerances
from tritonproof.validation.validator import Validator


class GenerationValidator(Validator):
    """The validator for every task whose `kind` is "generation"."""

    session_class: ClassVar[type[GenerationSession]] = GenerationSession

    def __init__(self, target: ValidationTarget, reference: CachedReference) -> None:
        super().__init__(target, reference)
        self._task = cast(GenerationTask, target.task)
        self._reference = GenerationReference(self._task, reference)

    @property
    def settings(self) -> Json:
        plain = vars(Settings())
        shown = {
            key: value
            for key, value in vars(self._task.settings).items()
            if value != plain[key] or key in ("max_new_tokens", "temperature")
        }
        fixed = {
            key: value
            for key, value in vars(self._task.facts).items()
            if value not in (None, "") and key.startswith(("prefix", "forced"))
        }
        return {"generation": shown | fixed}

    def run_reference_first(self, start_server: OpenServer) -> None:
        """The reference scores the served tokens, so it cannot run ahead. The report says so."""

    def predict_in_process(self, examples: Sequence[Any]) -> list[Generation]:
        reference = self._reference.uncached
        return [reference.generate(each.prompt, self._task.greedy)[0] for each in examples]

    def connect(self, server: Server) -> GenerationDeployment:
        target = self.target
        version = target.spec.model_version
        return GenerationDeployment.on(server, target.name, version, self._task.defaults)

    def open_session(self, server: Server, deployment: GenerationDeployment) -> GenerationSession:
        tolerances = self._calibrate()
        return self.session_class(self.target, self._reference, server, deployment, tolerances)

    def golden_answer(
        self, deployment: GenerationDeployment, example: Any, tie: float
    ) -> golden.Answer:
        task = self._task
        settings = replace(task.greedy, logprobs=task.options.top_logprobs)
        [served] = deployment.generate([example.prompt], settings)
        if deployment.generator.features.promises_logprobs and not served.logprobs:
            raise RequestFailed("the logprobs are missing")
        ids = task.encode(example.prompt)
        tokens = served.tokens or []
        steps = list(zip(tokens, served.logprobs or (), strict=False))
        # Not every engine scores the end token.
        values = [step[own] for own, step in steps if own not in task.facts.end_ids]
        if len(served.chosen_logprobs or ()) == settings.max_new_tokens and not settings.stop:
            values = served.chosen_logprobs or []
        if tie and not steps and settings.num_beams == 1:
            tokens, steps = self._reference_steps(deployment, ids, served.text, tie)
        ties = [
            golden.Tie(step=at, token=other, text=task.text_of(ids, [*tokens[:at], other]))
            for at, (own, step) in enumerate(steps)
            for other, logprob in step.items()
            if other != own and abs(logprob - step[own]) <= tie and settings.num_beams == 1
        ]
        outputs = {DECODE: np.array(values)} if values else {}
        return golden.Answer(
            example, str(served), outputs, is_generated=True, tokens=tokens, near_ties=ties
        )

    def _reference_steps(
        self, deployment: GenerationDeployment, ids: list[int], text: str, tie: float
    ) -> tuple[list[int], list[tuple[int, dict[int, float]]]]:
        """Let the reference tell the tokens of a text and their rivals, as the engine did not."""
        greedy = self._task.greedy
        penalises_prompt = deployment.generator.features.penalises_prompt
        reference = replace(self._reference, penalises_prompt=penalises_prompt)
        _, tokens = TextFollower(reference, ids, greedy, tie).follow(text)
        if not tokens:
            return [], []
        wanted = reference.own_tokens(ids, tokens)
        scores = reference.score(ids, tokens, wanted, greedy, penalised=True)
        columns = (scores["top_ids"], scores["top"], scores["wanted"][:, 0])
        rows = zip(tokens, *(column.tolist() for column in columns), strict=True)
        return tokens, [
            (own, {**dict(zip(best, logprobs, strict=True)), own: logprob})
            for own, best, logprobs, logprob in rows
        ]

    def _calibrate(self) -> Tolerances:
        """Measure the reference's rounding on two prompts, and see that it repeats itself."""
        progress.log.info("Measuring the reference's own rounding")
        spec = self.target.spec
        task = self._task
        reference = self._reference
        for name in spec.tolerances.keys() - {PREFILL, DECODE}:
            hint = did_you_mean(name, (PREFILL, DECODE))
            raise spec.mistake(f"tolerances.{name}", f"there is no tolerance '{name}'. {hint}")
        precision = PRECISIONS[spec.precision or "fp32"]
        tolerances = Tolerances(precision, spec.tolerances)
        probes = self.session_class.probes_class(task, spec.seed + 1, DECODE_LOOP_FEATURES)
        first = cast(PromptExample, self.target.examples[0]).prompt
        count = min(16, task.greedy.max_new_tokens)
        short = replace(task.greedy, num_beams=1, max_new_tokens=count, min_new_tokens=0)
        ids = task.encode(first)[None if task.facts.hearing else -128 :]
        tokens = reference.generate(first, short)[0].tokens or [0]
        for prompt, made in ((ids, tokens), (task.encode(probes.prompt(48)), probes.ids(count))):
            tolerances = tolerances.including(reference.rounding(prompt, made, precision, draws=1))
        wanted = reference.own_tokens(ids, tokens)
        once, again = (
            each.score(ids, tokens, wanted, short)["wanted"]
            for each in (reference, reference.uncached)
        )
        gap = float(np.abs(once - again).max())
        if gap > STEADY_SHARE * tolerances.rounding[DECODE].scale:
            raise ReferenceFailed(f"it changes from run to run: logprobs differ by {brief(gap)}")
        self.reference.source.release(keep="fp32")
        return tolerances
