"""Holds the answers of a generating model to the reference, a round at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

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


@dataclass(frozen=True)
class GenerationComparator(Comparator):
    """Gives one comparison for each prompt of each request."""

    reference: GenerationReference
    tolerances: Tolerances
    features: EngineFeatures
    # For a quantised model: its own files in process, which a lone request must repeat.
    own_files: TextConnection | None = None

    def prepared(self, requests: Sequence[GenerationRequest]) -> "GenerationComparator":
        """The reference scores the served tokens, so it can do nothing ahead."""
        return self

    def compare(self, round: Round, outcomes: Sequence[TextOutcome]) -> list[Comparison]:
        comparisons = [
            each
            for request, outcome in zip(round.requests, outcomes, strict=True)
            for each in self._compare_request(request, outcome, alone=not round.concurrent)
        ]
        problems = sampling_problems(round.requests, outcomes, self.features)
        faults = tuple(Difference.fault(TEXT, problem) for problem in problems)
        last = comparisons.pop()
        return [*comparisons, replace(last, differences=last.differences + faults)]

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
        for row, prompt in enumerate(request.prompts):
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
        found = list(prompt_differences(ids, served))
        if all(each.passed for each in found):
            scorer = TokenScorer(self.reference, self.tolerances, self.features)
            judged = [scorer.compare(ids, settings, served)]
            if not all(each.passed for each in judged[0]):
                judged += (scorer.compare(ids, settings, s) for s in self._without_end(served))
            found += next((each for each in judged if all(d.passed for d in each)), judged[0])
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
            caveat = f"{precision.name}, {how}"
        if settings.num_beams > 1 and served.tokens and all(each.passed for each in found):
            own = self.reference.generate(prompt, settings)[0].tokens or []
            if own != served.tokens and precision.is_full:
                found.append(self._beam_difference(ids, own, served.tokens, settings))
            elif own != served.tokens:
                # At a coarse precision, a near-tie in pruning can lead to a clearly other text.
                caveat = _OTHER_BEAM
        return found, caveat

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
