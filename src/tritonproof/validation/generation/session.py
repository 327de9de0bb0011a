"""Chooses the checks of a model that generates text, and compares its answers to the data."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version as library_version
from typing import Any, ClassVar, cast

from tritonproof.decoding.settings import FACTS_FILE
from tritonproof.errors import LoadRefused
from tritonproof.reports.results import CheckResult, Diagnosis
from tritonproof.reports.wording import counted
from tritonproof.runners.external_engine import TRIAL_SETTINGS, ContextExceeded
from tritonproof.runners.generation import EngineFeatures, LocalGenerator
from tritonproof.serving.server import Server
from tritonproof.tasks.generation.task import PromptExample
from tritonproof.validation.checks import Check, CheckContext
from tritonproof.validation.coverage import Reach
from tritonproof.validation.deployment import ProbeLimits, in_turn
from tritonproof.validation.diagnosis.generation import GenerationInvestigation
from tritonproof.validation.generation import checks
from tritonproof.validation.generation.comparator import GenerationComparator, of_part
from tritonproof.validation.generation.deployment import GenerationDeployment, GenerationRequest
from tritonproof.validation.generation.probes import GenerationProbes
from tritonproof.validation.generation.recording import GenerationRecording
from tritonproof.validation.generation.reference import (
    PREFILL,
    PROMPT_IDS,
    TEXT,
    GenerationReference,
)
from tritonproof.validation.request_log import RequestLog, Tally
from tritonproof.validation.saved_case import SavedCase
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.tolerances import Tolerances
from tritonproof.validation.validator import Advance, DataComparison, Session


class GenerationSession(Session):
    """An engine that has answered, with the tolerances that were measured on the reference."""

    kind = "generation"
    unit = "prompt"
    probes_class: ClassVar[type[GenerationProbes]] = GenerationProbes

    deployment: GenerationDeployment
    comparator: GenerationComparator
    examples: Sequence[PromptExample]

    def __init__(
        self,
        target: ValidationTarget,
        reference: GenerationReference,
        server: Server,
        deployment: GenerationDeployment,
        tolerances: Tolerances,
    ) -> None:
        self.target = target
        self.task = reference.task
        self.server = server
        self.deployment = deployment
        self.precision = tolerances.precision
        features = self._features_with_context()
        self.reference = replace(reference, penalises_prompt=features.penalises_prompt)
        self.probes = self.probes_class(self.task, target.spec.seed, features)
        self.examples = self._fitting_examples(features)
        # Sampled text cannot be compared, so the data is decoded greedily.
        self.greedy = self.task.greedy
        top = self.task.options.top_logprobs
        self.scored = replace(self.greedy, logprobs=top, prompt_logprobs=True)
        same_runtime = server.onnxruntime == library_version("onnxruntime")
        twin = self.local if self.precision.quantised and same_runtime else None
        self.comparator = GenerationComparator(self.reference, tolerances, features, twin)
        detail = "it gave the same logprobs twice"
        notes = tuple(self._notes())
        self.opening_results = [CheckResult("reference", "pass", detail, 2, notes=notes)]

    @cached_property
    def local(self) -> GenerationDeployment | None:
        """The version's own graphs, run in process, if they are at hand and load."""
        files = self.target.files
        with suppress(LoadRefused):
            if files and (files / FACTS_FILE).is_file():
                return GenerationDeployment(LocalGenerator(files))
        return None

    @property
    def parts(self) -> list[str]:
        """The parts of an answer that are compared. A sound has no token ids."""
        absent = (PROMPT_IDS, PREFILL) if self.task.facts.hearing else ()
        return [part for part in checks.PARTS if part not in absent]

    def checks(self, context: CheckContext) -> Iterator[Check]:
        yield from self.probes.checks(ProbeLimits.of(self.target.spec).in_flight)
        yield checks.StopsCheck(self)
        yield checks.BadRequestCheck(self, self.probes)
        yield checks.PromptsCheck(self)
        if self.task.options.min_rouge_l is not None:
            yield checks.RougeCheck(self.task.options.min_rouge_l)
        yield from self.quality_checks(context)

    def quality_checks(self, context: CheckContext) -> Iterator[Check]:
        """Yield a check of quality if some texts could not be held to the reference's."""
        if self.precision.quantised or context.data.tallies[TEXT].needs_quality:
            yield checks.TextQualityCheck(self)

    def judges_by_scores(self, data: DataComparison, has_labels: bool) -> bool:
        # Texts with no targets are judged token by token.
        if not has_labels or self.task.kind == "code":
            return False
        # That floor is on a bare mean, which part of the data cannot settle.
        return self.task.options.min_rouge_l is None and super().judges_by_scores(data, has_labels)

    def requests_for(self, examples: Sequence[Any]) -> list[GenerationRequest]:
        return [GenerationRequest((example.prompt,), self.scored) for example in examples]

    def compare_chunk(
        self, examples: Sequence[Any], log: RequestLog, advance: Advance
    ) -> DataComparison:
        own = [self.reference.generate(example.prompt, self.greedy)[0] for example in examples]
        comparisons = self.exchange("data", in_turn(self.requests_for(examples)), log, advance)
        differences = [each for comparison in comparisons for each in comparison.differences]
        return DataComparison(
            {part: Tally.of(of_part(each, part) for each in comparisons) for part in checks.PARTS},
            tuple(own),
            tuple(each.answer for each in comparisons),
            tuple(each.message for each in differences if each.near_tie and each.passed),
        )

    def investigate(self, log: RequestLog) -> tuple[Diagnosis, SavedCase]:
        assert log.failure
        name = self.target.name
        investigation = GenerationInvestigation(log, self, partial(self.server.reset, name))
        diagnosis, rounds = investigation.explain()
        recording = GenerationRecording.of(log.failure, rounds, self.comparator)
        return diagnosis, SavedCase(name, diagnosis.stage, recording)

    def reach(self, log: RequestLog) -> Reach:
        facts = self.task.facts
        sent = self.task.options.probed_token_ids * self.comparator.features.token_prompts
        ids = {"token ids": (min(sent, facts.vocabulary), facts.vocabulary)}
        compared = {part for seen in log.observations for part in seen.parts}
        parts = [part for part in self.parts if not (part == PREFILL and facts.has_encoder)]
        context = min(self.comparator.features.context or facts.context, facts.context)
        longest = facts.max_input or context - self.task.settings.max_new_tokens
        outputs = {part: part in compared for part in parts}
        why = "a few positions magnify the reference's own rounding past the ceiling"
        return Reach(longest, None, ids, outputs, why_undefined=why)

    def _features_with_context(self) -> EngineFeatures:
        """An engine that does not list its limit names it when a prompt is too long."""
        features = self.deployment.generator.features
        if features.whole_context or features.context:
            return features
        task = self.task
        probes = GenerationProbes(task, self.target.spec.seed, features)
        examples = cast(Sequence[PromptExample], self.target.examples)
        longest = max(probes.longest, *(len(task.encode(each.prompt)) for each in examples))
        # Some engines cut an answer short at their limit, so the trial holds the answer too.
        prompt = probes.filler(longest + task.settings.max_new_tokens)
        try:
            self.deployment.ask(GenerationRequest((prompt,), TRIAL_SETTINGS))
        except ContextExceeded as error:
            return replace(features, context=error.limit)
        return features

    def _fitting_examples(self, features: EngineFeatures) -> Sequence[PromptExample]:
        examples = cast(Sequence[PromptExample], self.target.examples)
        if not features.context:
            return examples
        fitting = [e for e in examples if len(self.task.encode(e.prompt)) <= self.probes.room]
        if not fitting:
            raise ContextExceeded(self.target.name, features.context)
        return fitting

    def _notes(self) -> Iterator[str]:
        features = self.comparator.features
        context = self.task.facts.context
        if features.context and features.context < context:
            yield f"The engine holds {features.context:,} of the model's {context:,} tokens."
        if left_out := len(self.target.examples) - len(self.examples):
            yield f"Left out as too long for the engine: {counted(left_out, 'prompt')}."
        if unprobed := self.probes.unprobed_thresholds:
            yield (
                f"The model computes differently past {unprobed[0]:,} tokens, and no probe went "
                "that far. Set 'task_options.long_prompt_tokens' above it, if the server has room."
            )
        if not features.penalises_prompt:
            yield (
                "The engine's repetition penalty spares the prompt's tokens, unlike that of "
                "transformers. The reference was made to do the same."
            )
        if self.target.spec.runs_reference_first:
            yield "The reference scores the served tokens, so it ran beside the server."
        if self.precision.quantised and not self.comparator.twin:
            name = self.precision.name
            yield f"{name} serving is not proved tightly: its files were not run in process."
