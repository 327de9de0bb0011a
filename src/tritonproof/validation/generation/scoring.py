"""Holds one generation to the reference, which scores the served tokens in one pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tritonproof.core.generation import (
    EngineFeatures,
    Generation,
    Steps,
    is_same_text,
    shared_start,
)
from tritonproof.decoding.settings import Settings
from tritonproof.reports.wording import brief
from tritonproof.tensors import Array, Arrays
from tritonproof.validation.comparison import Difference, contrast
from tritonproof.validation.generation import divergence
from tritonproof.validation.generation.reference import (
    DECODE,
    PREFILL,
    PROMPT_IDS,
    TEXT,
    GenerationReference,
)
from tritonproof.validation.generation.text_only import TextFollower
from tritonproof.validation.tolerances import DRAWS, Rounding, Tolerances

# The greatest tolerance for a prompt that was measured itself, as a share of the largest logit.
# In a trained language model, some random prompts magnify rounding hundreds of times.
_MEASURED_CEILING = 0.03
# At most one position in so many may be too unstable for any tolerance under the ceiling.
_POSITIONS_FOR_EACH_UNSTABLE = 50
_OWN_TIE = 1e-3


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
    features: EngineFeatures
    simulation: divergence.Simulation | None = None

    def compare(self, ids: list[int], settings: Settings, served: Generation) -> list[Difference]:
        """Return a difference for each part that the engine gave for the prompt `ids`."""
        # A quantised model's numbers rightly differ, so only their mean is held to the reference.
        is_quantised = self.tolerances.precision.quantised
        if settings.temperature and not self.features.raw_logprobs:
            # Engines differ in how much of the sampling they apply to logprobs, but not to choices.
            served = replace(served, logprobs=None)
        if not served.tokens:
            return [] if is_quantised else self._without_tokens(ids, settings, served)
        tokens = self._with_end(ids, served.tokens, settings)
        if problem := self._shape_problem(ids, tokens, settings, served):
            # Nothing else would show such a fault of a quantised engine in a replay.
            is_recorded = is_quantised and self.simulation is not None
            return [Difference(TEXT, problem, math.inf, is_wrong_text=is_recorded)]
        if not is_quantised:
            return self._numbers(ids, tokens, settings, served)
        if not self.simulation:
            return [Difference(TEXT)]
        wanted, rows = self._wanted(ids, tokens, served)
        views = self._views(ids, tokens, wanted, settings, served)
        given = ((PREFILL, served.prompt_logprobs), (DECODE, served.logprobs))
        return [
            *self._as_a_whole(ids, tokens, views, rows),
            *(Difference(part) for part, steps in given if steps),
            self._own_choices(ids, tokens, settings, wanted, rows),
        ]

    def _own_choices(
        self, ids: list[int], tokens: list[int], settings: Settings, wanted: Array, rows: Steps
    ) -> Difference:
        """A quantised model may choose otherwise than the reference, but not than its own list."""
        if settings.temperature or settings.num_beams > 1 or settings.forced_token_ids:
            return Difference(TEXT)
        for at, (token, step) in enumerate(zip(tokens, rows[-len(tokens) :], strict=True)):
            rival = max(step, key=step.__getitem__, default=token)
            if step.get(rival, 0) - step.get(token, math.inf) <= _OWN_TIE:
                continue
            plain, ruled = (
                self.reference.score(ids, tokens, wanted, settings, penalised=is_ruled)["wanted"]
                for is_ruled in (False, True)
            )
            # A penalty or a ban of the config's may have moved either token.
            if np.ptp((ruled - plain)[at - len(tokens)]) <= _OWN_TIE:
                chosen, best = map(self.reference.spelt, (token, rival))
                problem = f"token {at + 1} is {chosen}, though its own logprobs prefer {best}"
                return Difference(TEXT, problem, math.inf, is_wrong_text=True)
        return Difference(TEXT)

    def _as_a_whole(
        self, ids: list[int], tokens: list[int], views: list[Arrays], rows: Steps
    ) -> Iterator[Difference]:
        """At a coarse precision, a fault may hide at each position and show in their mean."""
        simulation = self.simulation
        if simulation is None:
            return
        served = divergence.listed_logprobs(rows, views[0]["wanted"].shape[1])
        found = min((divergence.divergence(view["wanted"], served) for view in views), key=np.sum)
        places = np.flatnonzero([bool(step) for step in rows])
        start = len(rows) - len(tokens)
        name = simulation.precision.name
        for part, own in ((PREFILL, places[places < start]), (DECODE, places[places >= start])):
            if own.size and any(
                divergence.mean_difference(part, found[own], simulation.usual, name)
            ):
                most = simulation.most_on(ids, tokens, bool(start), own)
                yield from divergence.mean_difference(part, found[own], most, name)

    def _views(
        self,
        ids: list[int],
        tokens: list[int],
        wanted: Array,
        settings: Settings,
        served: Generation,
    ) -> list[Arrays]:
        """Logprobs from before the penalties and from after them prove the model equally well."""
        views = [self.reference.score(ids, tokens, wanted, settings)]
        penalises = settings.repetition_penalty != 1 or settings.min_new_tokens
        if penalises and served.logprobs and not self.features.raw_logprobs:
            views.append(self.reference.score(ids, tokens, wanted, settings, penalised=True))
        return views

    def _without_tokens(
        self, ids: list[int], settings: Settings, served: Generation
    ) -> list[Difference]:
        """Find the tokens from the text, and compare the logprobs as far as they are certain."""
        texts = []
        tokens: list[int] = []
        if not settings.temperature:
            tie = 2 * self.tolerances.allowed(DECODE)
            is_trimmed = served.turn is not None or not self.features.takes_settings
            follower = TextFollower(self.reference, ids, settings, tie, is_trimmed)
            text, path = follower.follow(served.text)
            texts.append(text)
            if path and (served.logprobs or served.chosen_logprobs):
                tokens = follower.certain(path, served.text)
        steps = served.steps_along(tokens)
        if not (steps or served.prompt_logprobs):
            return texts
        # With no steps, any token will do to have the prompt scored.
        tokens = tokens[: len(steps)] or [0]
        known = replace(served, tokens=tokens, logprobs=steps)
        if problem := self._foreign_ids(tokens, known):
            return [Difference.fault(TEXT, problem)]
        return [*self._numbers(ids, tokens, settings, known, choices=False), *texts]

    def _numbers(
        self,
        ids: list[int],
        tokens: list[int],
        settings: Settings,
        served: Generation,
        choices: bool = True,
    ) -> list[Difference]:
        wanted, rows = self._wanted(ids, tokens, served)
        views = self._views(ids, tokens, wanted, settings, served)
        listed = min(settings.logprobs, self.features.most_logprobs) if served.whole_lists else 0
        gaps = min((_gaps(view, rows, listed) for view in views), key=np.sum)

        def judge(tolerances: Tolerances, gaps: Array) -> list[Difference]:
            found = list(_logprob_differences(gaps, len(tokens), served, tolerances))
            if choices and not settings.forced_token_ids:
                tie = 2 * tolerances.allowed(DECODE)
                found.append(self._choices(tokens, settings, views[0], tie))
            if all(each.passed for each in found):
                found += self._as_a_whole(ids, tokens, views, rows)
            return found

        found = judge(self.tolerances, gaps)
        errors = [each.error for each in found if not each.passed]
        precision = self.tolerances.precision
        raised = replace(precision, ceiling=max(precision.ceiling, _MEASURED_CEILING))
        lenient = replace(self.tolerances, precision=raised)
        if not (errors and lenient.could_excuse(DECODE, max(errors))):
            return found
        # Some inputs magnify rounding. Before one is failed, it is measured too.
        own, scale = self.reference.rounding_by_position(
            ids, tokens, precision, DRAWS, bool(served.prompt_logprobs)
        )
        measured = lenient.including(
            dict.fromkeys((PREFILL, DECODE), Rounding(float(own.max()), scale))
        )
        # There the ceiling alone would fail an error that the reference's own rounding explains.
        unstable = (gaps > measured.allowed(DECODE)) & (gaps <= precision.multiple * own)
        if not 0 < unstable.sum() <= len(gaps) // _POSITIONS_FOR_EACH_UNSTABLE:
            return judge(measured, gaps)
        return [
            replace(each, undefined=True) for each in judge(measured, np.where(unstable, 0, gaps))
        ]

    def _with_end(self, ids: list[int], tokens: list[int], settings: Settings) -> list[int]:
        """Some engines leave the end token out."""
        ends = self.reference.task.facts.end_ids
        stopped = self.reference.has_stopped(ids, tokens, settings)
        short = len(tokens) < settings.max_new_tokens and not (stopped or settings.forced_token_ids)
        if not (short and ends) or tokens[-1] in ends:
            return tokens
        if len(ends) == 1:
            return [*tokens, ends[0]]
        # It does not say which one it met, so the likeliest stands for that.
        wanted = np.tile(ends, (len(tokens) + 1, 1))
        scores = self.reference.score(ids, [*tokens, ends[0]], wanted, settings)
        return [*tokens, ends[int(scores["wanted"][-1].argmax())]]

    def _foreign_ids(self, tokens: list[int], served: Generation) -> str | None:
        steps = [*(served.logprobs or ()), *(served.prompt_logprobs or ())]
        named = [*tokens, *(token for step in steps for token in step)]
        if all(0 <= token < self.reference.task.facts.vocabulary for token in named):
            return None
        return "it gave token ids that the reference does not have"

    def _shape_problem(
        self, ids: list[int], tokens: list[int], settings: Settings, served: Generation
    ) -> str | None:
        task = self.reference.task
        if problem := self._foreign_ids(tokens, served):
            return problem
        if settings.forced_token_ids:
            return (
                None if tokens == list(settings.forced_token_ids) else "it left the forced tokens"
            )
        stopped = self.reference.has_stopped(ids, tokens[:-1], settings) or any(
            task.ends_on_stop_string(ids, tokens[:count]) for count in range(1, len(tokens))
        )
        if (
            stopped
            or len(tokens) > settings.max_new_tokens
            or set(tokens[:-1]) & set(task.facts.end_ids)
        ):
            return "it went on past an end token, a stop string or the token limit"
        text = self.reference.text(ids, tokens, settings)
        ended = tokens[-1] in task.facts.end_ids or self.reference.has_stopped(
            ids, tokens, settings
        )
        if not ended and len(tokens) < settings.max_new_tokens:
            return (
                f"it stopped after {len(tokens)} of {settings.max_new_tokens} tokens, for no reason"
            )
        if not is_same_text(served.text, text):
            return f"its text is not what its tokens spell: it {contrast(served.text, text)}"
        return None

    def _wanted(self, ids: list[int], tokens: list[int], served: Generation) -> tuple[Array, Steps]:
        """Return the ids that the engine listed at each position, and its logprobs for them."""
        wanted = self.reference.own_tokens(ids, tokens, whole=bool(served.prompt_logprobs))
        wanted = np.hstack([wanted, wanted[:, :1]])
        given = (
            (served.prompt_logprobs, len(wanted) - len(tokens)),
            (served.logprobs, len(tokens)),
        )
        rows: Steps = []
        for steps, count in given:
            listed = list(steps or [])[:count]
            rows += listed + [{}] * (count - len(listed))
        for row, step in zip(wanted, rows, strict=True):
            row[: len(step)] = list(step)[: len(row)]
        return wanted, rows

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


def _logprob_differences(
    gaps: Array, decoded: int, served: Generation, tolerances: Tolerances
) -> Iterator[Difference]:
    """Judge the error at each position. The last `decoded` of them are generated steps."""
    start = len(gaps) - decoded
    parts = (
        (PREFILL, served.prompt_logprobs, 0, start),
        (DECODE, served.logprobs, start, len(served.tokens or ())),
    )
    for part, given, first, count in parts:
        if given and len(given) != count:
            problem = f"there are {len(given)} {part} logprobs for {count} positions"
            yield Difference.fault(part, problem)
        elif given and any(given):
            errors = gaps[first : first + count]
            allowed = tolerances.allowed(part)
            at = int(np.argmax(errors > allowed))
            where = f"prompt position {at}" if part == PREFILL else f"decoded token {at + 1}"
            message = (
                f"{part} logprobs differ by {brief(errors.max())} (allowed {brief(allowed)}), "
                f"first at {where}"
            )
            yield Difference(part, message, float(errors.max()), allowed)


def _gaps(scores: Arrays, rows: Steps, listed: int) -> Array:
    """Return each position's largest error. A best token that the server left out counts too."""
    gaps = np.zeros(len(rows))
    for at, step in enumerate(rows):
        values = np.array(list(step.values()))[: scores["wanted"].shape[1]]
        errors = np.abs(values - scores["wanted"][at, : len(values)]).tolist()
        best = zip(scores["top_ids"][at, :listed].tolist(), scores["top"][at], strict=False)
        lowest = sorted(step.values())[-listed:][0] if step else -math.inf
        errors += [logprob - lowest for token, logprob in best if token not in step]
        gaps[at] = np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0)
    return gaps
