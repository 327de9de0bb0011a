"""Holds the answers of a generating model to the reference, a round at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tritonproof.core.chat import Chat
from tritonproof.core.deployment import TextConnection, TextOutcome
from tritonproof.core.generation import (
    EngineFeatures,
    Generation,
    GenerationRequest,
    Prompt,
    comparable,
)
from tritonproof.core.rounds import Round
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed
from tritonproof.reports.wording import brief
from tritonproof.tasks.codec import BatchTraits
from tritonproof.validation.comparison import (
    Cause,
    Comparator,
    Comparison,
    Difference,
    describe_failure,
)
from tritonproof.validation.generation import turns
from tritonproof.validation.generation.divergence import Simulation
from tritonproof.validation.generation.reference import (
    DECODE,
    PREFILL,
    PROMPT_IDS,
    TEXT,
    GenerationReference,
)
from tritonproof.validation.generation.sampling import sampling_problems
from tritonproof.validation.generation.scoring import (
    TokenScorer,
    prompt_differences,
)
from tritonproof.validation.generation.streams import stream_differences
from tritonproof.validation.tolerances import Tolerances

_SHARED_CHARACTERS = 16
_OTHER_BEAM = "beam search gave other texts, which only their quality can judge"


def refusal_difference(request: GenerationRequest, outcome: TextOutcome) -> Difference | None:
    """Judge a request that failed or should have. Return None if there is text to compare."""
    if isinstance(outcome, RequestFailed):
        failed = Difference.fault(TEXT, describe_failure(outcome), Cause.of_error(outcome))
        return Difference(TEXT) if request.must_fail else failed
    answered = Difference.fault(TEXT, "a prompt past the context was answered")
    return answered if request.must_fail else None


def round_differences(
    round: Round, outcomes: Sequence[TextOutcome], features: EngineFeatures
) -> list[Difference]:
    """Judge what shows only in several answers together."""
    problems = sampling_problems(round.requests, outcomes, features)
    faults = [Difference.fault(TEXT, problem) for problem in problems]
    return [*faults, *stream_differences(round.requests, outcomes)]


@dataclass(frozen=True)
class GenerationComparator(Comparator):
    """Gives one comparison for each prompt of each request."""

    reference: GenerationReference
    tolerances: Tolerances
    features: EngineFeatures
    # For a quantised model: its own files in process, which a lone request must repeat.
    own_files: TextConnection | None = None
    # For any other model that is not in fp32: what its precision costs the reference.
    simulation: Simulation | None = None

    def prepared(self, requests: Sequence[GenerationRequest]) -> "GenerationComparator":
        """The reference scores the served tokens, so it can do nothing ahead."""
        return self

    def compare(self, round: Round, outcomes: Sequence[TextOutcome]) -> list[Comparison]:
        comparisons = [
            each
            for request, outcome in zip(round.requests, outcomes, strict=True)
            for each in self._compare_request(request, outcome, alone=not round.concurrent)
        ]
        together = round_differences(round, outcomes, self.features)
        last = comparisons.pop()
        return [*comparisons, replace(last, differences=(*last.differences, *together))]

    def from_own_files(self, request: GenerationRequest) -> list[Generation] | None:
        """Return what a quantised model's own files give in process, if they are run and answer."""
        if self.own_files is None:
            return None
        [outcome] = self.own_files.send(Round([request]))
        return None if isinstance(outcome, RequestFailed) else outcome

    def _compare_request(
        self, request: GenerationRequest, outcome: TextOutcome, alone: bool
    ) -> Iterator[Comparison]:
        refusal = refusal_difference(request, outcome)
        from_files = self.from_own_files(request) if alone and not refusal else None
        unit = self.reference.task.prompts.unit
        for row, prompt in enumerate(map(self.features.sendable, request.prompts)):
            ids = self.reference.task.encode(prompt)
            traits = BatchTraits(len(request.prompts), len(ids), unit=unit)
            if refusal or isinstance(outcome, RequestFailed):
                yield Comparison(request, None, traits, (refusal,) if refusal else ())
                continue
            served = outcome[row]
            local = from_files[row] if from_files else None
            differences, caveat = self._judge(prompt, ids, request.settings, served, local)
            comparison = Comparison(
                request, served, traits, tuple(differences), caveat, caveat == _OTHER_BEAM
            )
            is_undefined = any(each.undefined for each in differences)
            yield replace(comparison, undefined_rows=int(is_undefined))

    def _judge(
        self,
        prompt: Prompt,
        ids: list[int],
        settings: Settings,
        served: Generation,
        local: Generation | None,
    ) -> tuple[list[Difference], str | None]:
        precision = self.tolerances.precision
        # Engines differ in how much of a forced call's terms they put into the prompt.
        is_forced = isinstance(prompt, Chat) and prompt.must_call
        found = [] if is_forced else list(prompt_differences(ids, served))
        if all(each.passed for each in found):
            judge = self._judge_turn if served.turn else self._judge_text
            found += judge(prompt, settings, served)
        if self.features.promises_logprobs:
            found += self._missing(settings, served)
        if local:
            found += self._against_own_files(served, local)
        caveat = None
        if not (self.features.takes_settings or all(each.passed for each in found)):
            caveat = self._other_honest_way(prompt, settings, served.text)
            found = [Difference(TEXT)] if caveat else found
        if precision.quantised:
            how = "held to its own files" if local else "so only seen to be well formed"
            if self.simulation and served.logprobs:
                how = "held to what that costs the reference"
            caveat = f"{precision.name}, {how}"
        if settings.num_beams > 1 and served.tokens and all(each.passed for each in found):
            own = self.reference.generate(prompt, settings)[0].tokens or []
            if own != served.tokens and precision.is_full:
                found.append(self._beam_difference(ids, own, served.tokens, settings))
            elif own != served.tokens:
                # At a coarse precision, a near-tie in pruning can lead to a clearly other text.
                caveat = _OTHER_BEAM
        return found, caveat

    def _judge_text(
        self, prompt: Prompt, settings: Settings, served: Generation
    ) -> list[Difference]:
        ids = self.reference.task.encode(prompt)
        scorer = TokenScorer(self.reference, self.tolerances, self.features, self.simulation)
        judged = [scorer.compare(ids, settings, served)]
        if not all(each.passed for each in judged[0]):
            judged += (scorer.compare(ids, settings, each) for each in self._without_end(served))
        return next((each for each in judged if all(d.passed for d in each)), judged[0])

    def _judge_turn(
        self, prompt: Prompt, settings: Settings, served: Generation
    ) -> list[Difference]:
        """Undo what a chat endpoint has parsed, and judge the text that the model wrote."""
        task = self.reference.task
        ids = task.encode(prompt)
        has_tools = isinstance(prompt, Chat) and "tools" in prompt.fields
        if isinstance(prompt, Chat) and task.chat_template:
            if prompt.is_constrained:
                return turns.constraint_differences(prompt, served)
            if problem := turns.unparsed_call(task.chat_template, prompt, served):
                return [Difference(TEXT, problem, np.inf, is_wrong_text=True)]
        if served.tokens and all(0 <= token < task.facts.vocabulary for token in served.tokens):
            written = self.reference.text(ids, served.tokens, settings)
        else:
            written = self.reference.generate(prompt, replace(settings, temperature=0.0))[0].text
        is_whole = turns.holds_text(served, written)
        text = written if is_whole else turns.with_reasoning(served, written)
        calls = served.turn.tool_calls if served.turn else ()
        if calls or (has_tools and served.finish_reason == "length"):
            # Once a call has begun, an engine may steer it, and may hold half of one back.
            if not (served.tokens and served.logprobs):
                return [Difference(TEXT)] if is_whole else []
            if is_whole or served.finish_reason == "length":
                settings = replace(settings, forced_token_ids=tuple(served.tokens))
        return self._judge_text(prompt, settings, replace(served, text=text))

    def _without_end(self, served: Generation) -> Iterator[Generation]:
        """An end token that is not special may be spelt out, as transformers' `decode` does."""
        task = self.reference.task
        for token in task.facts.end_ids:
            spelt = task.tokenizer.decode([token], skip_special_tokens=True)
            for ending in (spelt, f" {spelt}"):
                if spelt and served.text.endswith(ending):
                    yield replace(served, text=served.text.removesuffix(ending))

    def _other_honest_way(self, prompt: Prompt, settings: Settings, text: str) -> str | None:
        """Explain a script's text by a setting that we had to guess, as the user gave none."""
        task = self.reference.task
        ways = {"": settings}
        if task.facts.audio and "num_beams" not in task.stated and settings.num_beams == 1:
            ways["some by the 5 beams of transformers' pipeline"] = replace(settings, num_beams=5)
        text = comparable(text).strip()
        for name, way in ways.items():
            [own] = self.reference.generate(prompt, way)
            wanted = comparable(own.text).strip()
            if text == wanted and name:
                return name
            # On noise Whisper may repeat itself without end, until whichever limit it has.
            is_endless = len(own.tokens or ()) >= way.max_new_tokens
            shorter = min(text, wanted, key=len)
            is_shared = (
                len(shorter) >= _SHARED_CHARACTERS
                and text[: len(shorter)] == wanted[: len(shorter)]
            )
            if (
                task.facts.audio
                and is_endless
                and is_shared
                and "max_new_tokens" not in task.stated
            ):
                return "an answer that never ends was compared as far as both sides went"
        return None

    def _beam_difference(
        self, ids: list[int], own: list[int], served: list[int], settings: Settings
    ) -> Difference:
        ours, theirs = (self.reference.sequence_score(ids, t, settings) for t in (own, served))
        gap = abs(ours - theirs)
        message = f"beam search gave another text, whose score differs by {brief(gap)}"
        return Difference(TEXT, message, gap, 2 * self.tolerances.allowed(DECODE), near_tie=True)

    def _missing(self, settings: Settings, served: Generation) -> list[Difference]:
        has_prefill = len(served.prompt_ids or ()) > 1 and not self.reference.task.facts.has_encoder
        absent = {
            DECODE: settings.logprobs and not served.logprobs,
            PREFILL: settings.prompt_logprobs and has_prefill and not served.prompt_logprobs,
        }
        return [Difference.fault(p, f"the {p} logprobs are missing") for p in absent if absent[p]]

    def _against_own_files(self, served: Generation, local: Generation) -> Iterator[Difference]:
        origin = "those that its own files give in process"
        if served.tokens != local.tokens:
            yield Difference.fault(TEXT, f"its tokens are not {origin}")
            return
        pairs = {
            PREFILL: (served.prompt_logprobs, local.prompt_logprobs),
            DECODE: (served.logprobs, local.logprobs),
        }
        for part, (ours, theirs) in pairs.items():
            steps = zip(ours or (), theirs or (), strict=False)
            if errors := [abs(a.get(token, np.inf) - b[token]) for a, b in steps for token in b]:
                message = f"{part} logprobs are not {origin}"
                yield Difference(part, message, max(errors), self.tolerances.allowed(part))


def of_part(comparison: Comparison, part: str) -> Comparison:
    """Return the comparison of just one part of an answer, such as its prefill logprobs."""
    own = tuple(
        replace(each, supporting=False) for each in comparison.differences if each.part == part
    )
    caveat = None if part == PROMPT_IDS else comparison.caveat
    return replace(comparison, differences=own, caveat=caveat)
