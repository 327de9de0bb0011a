"""An engine that has answered, and how its answers to the data are compared."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from tritonproof.core.check_names import CheckName
from tritonproof.core.deployment import Deployment, TextConnection
from tritonproof.core.generation import (
    TRIAL_SETTINGS,
    ContextExceeded,
    EngineFeatures,
    GenerationRequest,
)
from tritonproof.core.results import CheckResult, Unaccounted
from tritonproof.core.rounds import Round, in_turn
from tritonproof.errors import LoadRefused
from tritonproof.validation.edit_plan import EditPlan
from tritonproof.validation.generation.comparator import GenerationComparator, of_part
from tritonproof.validation.generation.divergence import Simulation
from tritonproof.validation.generation.edits import prompt_editors
from tritonproof.validation.generation.probes import GenerationProbes
from tritonproof.validation.generation.reference import (
    DECODE,
    PREFILL,
    PROMPT_IDS,
    TEXT,
    GenerationReference,
)
from tritonproof.validation.request_log import RequestLog, Tally
from tritonproof.validation.run import Run
from tritonproof.validation.session import Accepted, Advance, DataComparison, Session
from tritonproof.validation.tolerances import Tolerances

_EDITED_PROMPTS = 4
_EDITED_LENGTH = 12
# Each costs a decode and a scoring pass of a language model.
_MOST_EDITS = 48


class GenerationSession(Session):
    """An engine that has answered, with the tolerances that were measured on the reference."""

    client: TextConnection
    comparator: GenerationComparator
    # Each has a `prompt`, and a `target` or None.
    examples: Sequence[Any]

    def __init__(
        self,
        run: Run,
        deployment: Deployment,
        client: TextConnection,
        reference: GenerationReference,
        tolerances: Tolerances,
        samples: Sequence[tuple[list[int], list[int]]],
    ) -> None:
        """`samples` are the prompts and continuations on which the tolerances were measured."""
        self.run = run
        self.deployment = deployment
        self.client = client
        self.task = task = reference.task.for_engine(client.generator.features)
        self.unit = task.prompts.noun
        self.precision = tolerances.precision
        self.decoder = run.files.decoder() if run.files else None
        features = self._features_with_context()
        self.reference = replace(
            reference,
            task=task,
            penalises_prompt=features.penalises_prompt,
            counts_opening=features.takes_settings,
        )
        self.probes = GenerationProbes(task.prompts(task, features, run.standard.random("probes")))
        self.fitting_examples = self._fitting_examples(features)
        self.examples = self.fitting_examples
        if task.most_compared:
            self.examples = self.examples[: task.most_compared]
        # Sampled text cannot be compared, so the data is decoded greedily.
        self.scored = replace(task.greedy, logprobs=task.probing.top_logprobs, prompt_logprobs=True)
        same_runtime = self.decoder and deployment.shares_library(self.decoder.library)
        own_files = self.in_process if self.precision.quantised and same_runtime else None
        simulation = None
        # Our own int8 is quantised in another way than engines' weights are.
        if self.precision.simulated and not (
            self.precision.quantised and features.promises_logprobs
        ):
            simulation = Simulation(self.reference, self.precision, samples)
            self.applies_tolerances = not self.precision.quantised
        self.comparator = GenerationComparator(
            self.reference, tolerances, features, own_files, simulation
        )
        detail = "it gave the same logprobs twice"
        notes = tuple(self._notes())
        self.opening_results = [CheckResult(CheckName.REFERENCE, "pass", detail, 2, notes=notes)]

    @cached_property
    def in_process(self) -> TextConnection | None:
        """The version's own graphs, if they are at hand. They are loaded when first needed."""
        with suppress(LoadRefused):
            if self.decoder:
                return TextConnection(self.decoder.load())
        return None

    @cached_property
    def edit_plan(self) -> EditPlan:
        task = self.task
        space = task.prompts(task, self.comparator.features, self.run.standard.random("edits"))
        prompts = (space.filler(_EDITED_LENGTH) for _ in range(_EDITED_PROMPTS))
        plain = [GenerationRequest((each,), self.probes.short_settings) for each in prompts]
        editors = prompt_editors(space, min(self.probes.longest, space.room))
        return EditPlan(editors, plain, self.run.constants, self.run.standard, _MOST_EDITS)

    @property
    def parts(self) -> list[CheckName]:
        """The parts of an answer that are compared."""
        if self.task.prompts.has_token_ids:
            return [PROMPT_IDS, PREFILL, DECODE, TEXT]
        return [DECODE, TEXT]

    def offers(self) -> Mapping[str, Callable[[], object]]:
        return {"generation": lambda: True, "model-reference": lambda: True}

    def judges_by_scores(self, data: DataComparison, has_labels: bool) -> bool:
        # Texts with no targets are judged token by token.
        if not has_labels or self.task.most_compared:
            return False
        # That floor is on a mean with no interval, which part of the data cannot settle.
        return self.task.probing.min_rouge_l is None and super().judges_by_scores(data, has_labels)

    def requests_for(self, examples: Sequence[Any]) -> list[GenerationRequest]:
        return [GenerationRequest((example.prompt,), self.scored) for example in examples]

    def compare_chunk(
        self, examples: Sequence[Any], log: RequestLog, advance: Advance
    ) -> DataComparison:
        prompts = map(self.comparator.features.sendable, (each.prompt for each in examples))
        own = [self.reference.generate(prompt, self.task.greedy)[0] for prompt in prompts]
        rounds = in_turn(self.requests_for(examples))
        comparisons = self.exchange(CheckName.DATA, rounds, log, advance)
        differences = [each for comparison in comparisons for each in comparison.differences]
        return DataComparison(
            {part: Tally.of(of_part(each, part) for each in comparisons) for part in self.parts},
            tuple(own),
            tuple(each.answer for each in comparisons),
            tuple(each.message for each in differences if each.near_tie and each.passed),
        )

    def accepted(self, log: RequestLog) -> Accepted:
        facts = self.task.facts
        features = self.comparator.features
        sent = self.task.probing.probed_token_ids if features.token_prompts else 0
        compared = {part for seen in log.observations for part in seen.parts}
        parts = [part for part in self.parts if not (part == PREFILL and facts.has_encoder)]
        context = min(features.context or facts.context, facts.context)
        return Accepted(
            longest=facts.max_input or context - self.task.settings.max_new_tokens,
            most_rows=None,
            ids={"token ids": (min(sent, facts.vocabulary), facts.vocabulary)},
            outputs={part: part in compared for part in parts},
            why_undefined="a few positions magnify the reference's own rounding past the ceiling",
            unaccounted=list(self._unaccounted()),
        )

    def _features_with_context(self) -> EngineFeatures:
        """An engine that does not list its limit names it when a prompt is too long."""
        features = self.client.generator.features
        if features.whole_context or features.context or not features.takes_settings:
            return features
        task = self.task
        space = task.prompts(task, features, self.run.standard.random("probes"))
        examples: Sequence[Any] = self.run.examples
        lengths = (len(task.encode(each.prompt)) for each in examples)
        longest = max(GenerationProbes(space).longest, *lengths)
        # Some engines cut an answer short at their limit, so the trial holds the answer too.
        prompt = space.filler(longest + task.settings.max_new_tokens)
        try:
            self.client.send(Round([GenerationRequest((prompt,), TRIAL_SETTINGS)]))
        except ContextExceeded as error:
            return replace(features, context=error.limit)
        return features

    def _fitting_examples(self, features: EngineFeatures) -> Sequence[Any]:
        examples: Sequence[Any] = self.run.examples
        if not features.context:
            return examples
        room = self.probes.space.room
        fitting = [each for each in examples if len(self.task.encode(each.prompt)) <= room]
        if not fitting:
            raise ContextExceeded(self.run.name, features.context)
        return fitting

    def _unaccounted(self) -> Iterator[Unaccounted]:
        features = self.comparator.features
        for name in features.unknown_inputs:
            yield Unaccounted(name, "an input that no known engine has")
        for name in features.unknown_outputs:
            yield Unaccounted(name, "an output that no known engine has")
        if not features.penalises_prompt:
            why = "the engine's repetition penalty spares the prompt, unlike that of transformers"
            yield Unaccounted("prompt-penalty", why)
        left_out = len(self.run.examples) - len(self.fitting_examples)
        if left_out:
            yield Unaccounted(
                "long-prompts", f"{left_out:,} of the prompts are too long for the engine"
            )

    def _notes(self) -> Iterator[str]:
        features = self.comparator.features
        context = self.task.facts.context
        if features.context and features.context < context:
            yield f"The engine holds {features.context:,} of the model's {context:,} tokens."
        if unprobed := self.probes.unprobed_thresholds:
            yield (
                f"The model computes differently past {unprobed[0]:,} tokens, and no probe went "
                "that far. Set 'task_options.long_prompt_tokens' above it, if the server has room."
            )
        if features.only_chat:
            yield "The engine takes only messages, so each prompt was sent as a user's."
        elif self.task.defaults.chat and not features.chat:
            yield "It takes only finished prompts, so its clients must apply the chat template."
        if self.run.reference_first:
            yield "The reference scores the served tokens, so it ran beside the server."
        if self.precision.quantised and not (
            self.comparator.own_files or self.comparator.simulation
        ):
            name = self.precision.name
            yield f"{name} serving is not proved tightly: its files were not run in process."
