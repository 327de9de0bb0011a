"""Validate a model that generates text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tritonproof import progress
from tritonproof.core.deployment import Deployment, TextConnection
from tritonproof.core.generation import DECODE_LOOP_FEATURES, Generation, GenerationRequest
from tritonproof.core.precisions import Precision
from tritonproof.core.results import Diagnosis, Json
from tritonproof.core.rounds import ask
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed, did_you_mean
from tritonproof.reports.wording import brief
from tritonproof.tasks.generation.prompts import PromptTask
from tritonproof.tensors import Arrays
from tritonproof.validation import golden
from tritonproof.validation.checks import Check
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.diagnosis.generation import GenerationInvestigation
from tritonproof.validation.edit_checks import edit_checks
from tritonproof.validation.generation import chat_checks, checks
from tritonproof.validation.generation.divergence_check import DivergenceCheck
from tritonproof.validation.generation.end_tokens import EndTokensCheck
from tritonproof.validation.generation.recording import GenerationRecording
from tritonproof.validation.generation.reference import DECODE, PREFILL, GenerationReference
from tritonproof.validation.generation.scripts import connect_generator
from tritonproof.validation.generation.session import GenerationSession
from tritonproof.validation.generation.text_only import TextFollower
from tritonproof.validation.modality import Modality
from tritonproof.validation.request_log import RequestLog
from tritonproof.validation.run import Run
from tritonproof.validation.saved_case import SavedCase
from tritonproof.validation.tolerances import STEADY_SHARE, Tolerances


class GenerationModality(Modality):
    """The modality of every `PromptTask`."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert isinstance(run.task, PromptTask)
        self._task = run.task
        scorer = run.reference.source.text_scorer()
        if scorer is None:
            raise run.standard.mistake(
                "reference_runtime", "this reference cannot score generated text. Use torch."
            )
        self._reference = GenerationReference(self._task, run.reference, scorer)

    def report_keys(self) -> Mapping[str, Json]:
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

    def predict_in_process(self, examples: Sequence[Any]) -> list[Generation]:
        reference = self._reference.uncached
        return [reference.generate(each.prompt, self._task.greedy)[0] for each in examples]

    def connect(self, deployment: Deployment) -> TextConnection:
        return connect_generator(deployment, self._task.defaults, self.run.with_codec)

    def open_session(self, deployment: Deployment, client: TextConnection) -> GenerationSession:
        samples = self._samples()
        precision = self.run.standard.precision()
        if not client.generator.features.promises_logprobs:
            precision = precision.on_an_engine()
        with progress.waiting("Measuring the reference's own rounding", about=self.run.name):
            tolerances = self._calibrate(samples, precision)
        return GenerationSession(self.run, deployment, client, self._reference, tolerances, samples)

    def checks(self, session: GenerationSession) -> list[Check]:
        edits, exploring = edit_checks(session)
        return [
            *session.probes.checks(self.run.standard.load.in_flight),
            *edits,
            checks.StopsCheck(session),
            chat_checks.TemplateCheck(session),
            checks.BadRequestCheck(session),
            checks.PromptsCheck(session),
            EndTokensCheck(session),
            chat_checks.StreamsCheck(session),
            chat_checks.ToolsCheck(session),
            chat_checks.JsonCheck(session),
            DivergenceCheck(session),
            checks.RougeCheck(session),
            checks.TextQualityCheck(session),
            exploring,
        ]

    def investigate(
        self, session: GenerationSession, log: RequestLog
    ) -> tuple[Diagnosis, SavedCase]:
        assert log.failure
        investigation = GenerationInvestigation(log, session)
        diagnosis, rounds = investigation.explain()
        recording = GenerationRecording.of(investigation.failure, rounds, session.comparator)
        return diagnosis, SavedCase(self.run.name, diagnosis.stage, recording)

    def golden_answer(self, client: TextConnection, example: Any, tie: float) -> golden.Answer:
        features = client.generator.features
        task = self._task.for_engine(features)
        settings = replace(task.greedy, logprobs=task.probing.top_logprobs)
        [served] = ask(client, GenerationRequest((example.prompt,), settings))
        if features.promises_logprobs and not served.logprobs:
            raise RequestFailed("the logprobs are missing")
        ids = task.encode(features.sendable(example.prompt))
        tokens = served.tokens or []
        steps = list(zip(tokens, served.logprobs or (), strict=False))
        # Not every engine scores the end token.
        values = [step[own] for own, step in steps if own not in task.facts.end_ids]
        if len(served.chosen_logprobs or ()) == settings.max_new_tokens and not settings.stop:
            values = served.chosen_logprobs or []
        if tie and not steps and settings.num_beams == 1:
            tokens, steps = self._reference_steps(client, ids, served.text, tie)
        ties = [
            golden.Tie(step=at, token=other, text=task.text_of(ids, [*tokens[:at], other]))
            for at, (own, step) in enumerate(steps)
            for other, logprob in step.items()
            if other != own and abs(logprob - step[own]) <= tie and settings.num_beams == 1
        ]
        outputs: Arrays = {DECODE: np.array(values)} if values else {}
        calls = served.turn.tool_calls if served.turn else ()
        text = "\n".join([str(served), *(f"{call.name}({call.arguments})" for call in calls)])
        return golden.Answer(
            example, text, outputs, is_generated=True, tokens=tokens, near_ties=ties
        )

    def _reference_steps(
        self, client: TextConnection, ids: list[int], text: str, tie: float
    ) -> tuple[list[int], list[tuple[int, dict[int, float]]]]:
        """Let the reference tell the tokens of a text and their rivals, as the engine did not."""
        greedy = self._task.greedy
        penalises_prompt = client.generator.features.penalises_prompt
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

    @property
    def _short(self) -> Settings:
        greedy = self._task.greedy
        count = min(16, greedy.max_new_tokens)
        return replace(greedy, num_beams=1, max_new_tokens=count, min_new_tokens=0)

    def _samples(self) -> list[tuple[list[int], list[int]]]:
        """Return a real prompt and a random one, each with a continuation of its kind."""
        task = self._task
        probes = task.prompts(task, DECODE_LOOP_FEATURES, self.run.standard.random("calibration"))
        example: Any = self.run.examples[0]
        ids = task.encode(example.prompt)
        if task.prompts.has_token_ids:
            ids = ids[-128:]
        tokens = self._reference.generate(example.prompt, self._short)[0].tokens or [0]
        random = task.encode(probes.prompt(48))
        return [(ids, tokens), (random, list(probes.ids(self._short.max_new_tokens)))]

    def _calibrate(
        self, samples: Sequence[tuple[list[int], list[int]]], precision: Precision
    ) -> Tolerances:
        """Measure the reference's rounding on the samples, and see that it repeats itself."""
        standard = self.run.standard
        reference = self._reference
        for name in standard.tolerances.keys() - {PREFILL, DECODE}:
            hint = did_you_mean(name, (PREFILL, DECODE))
            raise standard.mistake(f"tolerances.{name}", f"there is no tolerance '{name}'. {hint}")
        tolerances = Tolerances(precision, standard.tolerances)
        for prompt, made in samples:
            tolerances = tolerances.including(reference.rounding(prompt, made, precision, draws=1))
        ids, tokens = samples[0]
        wanted = reference.own_tokens(ids, tokens)
        once, again = (
            each.score(ids, tokens, wanted, self._short)["wanted"]
            for each in (reference, reference.uncached)
        )
        gap = float(np.abs(once - again).max())
        if gap > STEADY_SHARE * tolerances.rounding[DECODE].scale:
            raise ReferenceFailed(f"it changes from run to run: logprobs differ by {brief(gap)}")
        self.run.reference.source.release("fp32")
        return tolerances
