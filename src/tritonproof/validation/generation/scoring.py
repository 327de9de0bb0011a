"""Hold one generation to the reference, which scores the served tokens in one pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tritonproof.decoding.settings import Settings, cut_at_stop, shared_start
from tritonproof.reports.wording import brief
from tritonproof.runners.generation import Generation, Steps
from tritonproof.tensors import Array, Arrays
from tritonproof.validation.comparison import Difference
from tritonproof.validation.generation.reference import (
    DECODE,
    PREFILL,
    PROMPT_IDS,
    TEXT,
    GenerationReference,
)
from tritonproof.validation.generation.text_only import follow_text
from tritonproof.validation.tolerances import DRAWS, Tolerances

# The greatest tolerance for a prompt that was measured itself, as a share of the largest logit.
# In a trained language model, some random prompts magnify rounding hundreds of times.
_MEASURED_CEILING = 0.03


def prompt_differences(ids: list[int], served: Generation) -> Iterator[Difference]:
    """Compare the engine's token ids for the prompt, or their count, if it gives either."""
    if served.prompt_ids not in (None, ids):
        given = served.prompt_ids or []
        at = shared_start(ids, given)
        near = slice(max(at - 1, 0), at + 3)
        problem = f"the prompt's token ids differ at position {at}: {given[near]}, not {ids[near]}"
        yield Difference.fault(PROMPT_IDS, problem)
    elif served.prompt_count not in (None, len(ids)):
        problem = f"the prompt has {served.prompt_count} tokens, not {len(ids)}"
        yield Difference.fault(PROMPT_IDS, problem)
    elif served.prompt_ids or served.prompt_count:
        yield Difference(PROMPT_IDS, supporting=True)


@dataclass(frozen=True)
class TokenScorer:
    """Compares the logprobs and the choices of one generation with the reference's."""

    reference: GenerationReference
    tolerances: Tolerances

    def compare(self, ids: list[int], settings: Settings, served: Generation) -> list[Difference]:
        """Return a difference for each part that the engine gave for the prompt `ids`."""
        # A quantised model's numbers rightly differ, so only its form is held to the reference.
        form_only = self.tolerances.precision.quantised
        if not served.tokens:
            return [] if form_only else list(self._without_tokens(ids, settings, served))
        tokens = self._with_end(ids, served.tokens, settings)
        if problem := self._shape_problem(ids, tokens, settings, served):
            return [Difference.fault(TEXT, problem)]
        return [Difference(TEXT)] if form_only else self._numbers(ids, tokens, settings, served)

    def _without_tokens(
        self, ids: list[int], settings: Settings, served: Generation
    ) -> Iterator[Difference]:
        if served.prompt_logprobs:
            # Any token will do to have the prompt scored.
            yield from self._numbers(ids, [0], replace(settings, forced_token_ids=(0,)), served)
        if not settings.temperature:
            tie = 2 * self.tolerances.allowed(DECODE)
            yield follow_text(self.reference, ids, settings, served.text, tie)

    def _numbers(
        self, ids: list[int], tokens: list[int], settings: Settings, served: Generation
    ) -> list[Difference]:
        scores, rows = self._scores(ids, tokens, settings, served)
        found = list(self._measure(tokens, settings, served, scores, rows))
        errors = [each.error for each in found if not each.passed]
        precision = self.tolerances.precision
        raised = replace(precision, ceiling=max(precision.ceiling, _MEASURED_CEILING))
        lenient = replace(self.tolerances, precision=raised)
        if not (errors and lenient.could_excuse(DECODE, max(errors))):
            return found
        # Some inputs magnify rounding. Before one is failed, it is measured too.
        measured = lenient.including(self.reference.rounding(ids, tokens, precision, DRAWS))
        scorer = replace(self, tolerances=measured)
        return list(scorer._measure(tokens, settings, served, scores, rows))

    def _with_end(self, ids: list[int], tokens: list[int], settings: Settings) -> list[int]:
        """Some engines leave the end token out."""
        ends = self.reference.task.facts.end_ids
        stopped = cut_at_stop(self.reference.task.text_of(ids, tokens), settings.stop) is not None
        short = len(tokens) < settings.max_new_tokens and not (stopped or settings.forced_token_ids)
        return [*tokens, ends[0]] if short and ends and tokens[-1] not in ends else tokens

    def _shape_problem(
        self, ids: list[int], tokens: list[int], settings: Settings, served: Generation
    ) -> str | None:
        task = self.reference.task
        steps = [*(served.logprobs or ()), *(served.prompt_logprobs or ())]
        named = [*tokens, *(token for step in steps for token in step)]
        if not all(0 <= token < task.facts.vocabulary for token in named):
            return "it gave token ids that the reference does not have"
        if settings.forced_token_ids:
            return (
                None if tokens == list(settings.forced_token_ids) else "it left the forced tokens"
            )
        stopped = cut_at_stop(task.text_of(ids, tokens[:-1]), settings.stop) is not None
        if (
            stopped
            or len(tokens) > settings.max_new_tokens
            or set(tokens[:-1]) & set(task.facts.end_ids)
        ):
            return "it went on past an end token, a stop string or the token limit"
        text = self.reference.text(ids, tokens, settings)
        ended = tokens[-1] in task.facts.end_ids or text != task.text_of(ids, tokens)
        if not ended and len(tokens) < settings.max_new_tokens:
            return (
                f"it stopped after {len(tokens)} of {settings.max_new_tokens} tokens, for no reason"
            )
        # Engines differ in what they make of half a character.
        if served.text.replace("\ufffd", "") != text.replace("\ufffd", ""):
            return f"its text is {served.text!r:.80}, and its tokens spell {text!r:.80}"
        return None

    def _scores(
        self, ids: list[int], tokens: list[int], settings: Settings, served: Generation
    ) -> tuple[Arrays, Steps]:
        wanted = self.reference.own_tokens(ids, tokens, whole=bool(served.prompt_logprobs))
        wanted = np.hstack([wanted, wanted[:, :1]])
        given = (
            (served.prompt_logprobs, len(wanted) - len(tokens)),
            (served.logprobs, len(tokens)),
        )
        rows = [row for steps, count in given for row in [*(steps or []), *[{}] * count][:count]]
        for row, step in zip(wanted, rows, strict=True):
            row[: len(step)] = list(step)[: len(row)]
        return self.reference.score(ids, tokens, wanted, settings), rows

    def _measure(
        self,
        tokens: list[int],
        settings: Settings,
        served: Generation,
        scores: Arrays,
        rows: Steps,
    ) -> Iterator[Difference]:
        gaps = _gaps(scores, rows, settings.logprobs if served.whole_lists else 0)
        start = len(rows) - len(tokens)
        parts = (
            (PREFILL, served.prompt_logprobs, 0, start),
            (DECODE, served.logprobs, start, len(served.tokens or ())),
        )
        for part, given, first, count in parts:
            if given and len(given) != count:
                yield Difference.fault(
                    part, f"there are {len(given)} {part} logprobs for {count} positions"
                )
            elif given:
                errors = gaps[first : first + count]
                allowed = self.tolerances.allowed(part)
                at = int(np.argmax(errors > allowed))
                where = f"prompt position {at}" if part == PREFILL else f"decoded token {at + 1}"
                message = (
                    f"{part} logprobs differ by {brief(errors.max())} (allowed {brief(allowed)}), "
                    f"first at {where}"
                )
                yield Difference(part, message, float(errors.max()), allowed)
        if not settings.forced_token_ids:
            yield self._choices(tokens, settings, scores, 2 * self.tolerances.allowed(DECODE))

    def _choices(
        self, tokens: list[int], settings: Settings, scores: Arrays, tie: float
    ) -> Difference:
        least = (
            scores["least"] if settings.num_beams == 1 else np.nan_to_num(scores["own"], neginf=0)
        )
        margins = np.nan_to_num(least - scores["own"], nan=np.inf, posinf=np.inf).clip(0)
        if not margins.any():
            return Difference(TEXT, allowed=tie)
        at = int(np.argmax(margins > (tie if margins.max() > tie else 0)))
        ours, theirs = (
            self.reference.spelt(token) for token in (int(scores["best_id"][at]), tokens[at])
        )
        if settings.temperature or settings.num_beams > 1:
            message = f"token {at + 1} is {theirs}, which the generation config rules out"
        else:
            verdict = "a fault" if margins[at] > tie else "a near-tie"
            message = (
                f"token {at + 1} is {theirs}, and the reference prefers {ours} by "
                f"{brief(margins[at])}: {verdict}, since rounding explains {brief(tie)}"
            )
        return Difference(TEXT, message, float(margins.max()), tie, near_tie=True)


def _gaps(scores: Arrays, rows: Steps, listed: int) -> Array:
    """For each position, the largest error; a best token that the server left out counts too."""
    gaps = np.zeros(len(rows))
    for at, step in enumerate(rows):
        values = np.array(list(step.values()))[: scores["wanted"].shape[1]]
        errors = np.abs(values - scores["wanted"][at, : len(values)]).tolist()
        best = zip(scores["top_ids"][at, :listed].tolist(), scores["top"][at], strict=False)
        lowest = sorted(step.values())[-listed:][0] if step else -math.inf
        errors += [logprob - lowest for token, logprob in best if token not in step]
        gaps[at] = np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0)
    return gaps
