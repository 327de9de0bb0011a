"""Judges a lossy engine by its mean KL divergence, against what its bits cost the reference."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tritonproof import progress
from tritonproof.core.check_names import CheckName
from tritonproof.core.generation import (
    TRIAL_SETTINGS,
    Generation,
    GenerationRequest,
    Prompt,
    Steps,
)
from tritonproof.core.results import CheckResult, Diagnosis, Json, Status, Unaccounted
from tritonproof.core.rounds import ask
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed
from tritonproof.reports.wording import brief
from tritonproof.tasks.sample_text import sample_text
from tritonproof.tensors import Array
from tritonproof.validation.checks import EARLIER_FAILURE, CheckContext
from tritonproof.validation.generation.checks import GenerationCheck
from tritonproof.validation.generation.divergence import (
    LEAST_DIVERGENCE,
    divergence,
    listed_logprobs,
)
from tritonproof.validation.quality.statistics import CONFIDENCE
from tritonproof.validation.session import Advance

# So many positions come from given text, and at most so many from the engine's own answers.
_GIVEN_POSITIONS = 384
_ANSWERED_POSITIONS = 256
_MOST_ANSWERS = 64
_FEWEST_POSITIONS = 64
# Neighbouring positions are alike, so they are drawn together.
_BLOCK = 8
_DRAWS = 2000
# An engine may diverge so many times as much as the simulation. Each bit less costs four times.
_QUANTISED_MULTIPLE = 2
_HALF_MULTIPLE = 4
# The simulation's divergence over so many tokens stands for that over all of them.
_WIDE = 1024
_ACTIVATIONS = "activations"
_AS_GIVEN = Settings(forced_token_ids=(0,))


@dataclass(frozen=True)
class _Sequence:
    """Tokens after a prompt, and the engine's list before each of them. A list may be empty."""

    prompt: list[int]
    tokens: list[int]
    steps: Steps

    @property
    def listed(self) -> int:
        return sum(1 for step in self.steps if step)


class DivergenceCheck(GenerationCheck):
    """Measures the KL divergence and the agreement on the top token, along the same tokens."""

    name = CheckName.DIVERGENCE

    def applies(self, context: CheckContext) -> bool:
        return self.session.comparator.simulation is not None

    def run(self, context: CheckContext) -> CheckResult:
        if any(cause.kind == "error" for cause in context.log.failures):
            return CheckResult(self.name, "skipped", EARLIER_FAILURE)
        if not any(made and made.logprobs for made in context.compare_data().served):
            return CheckResult(self.name, "skipped", "the engine lists no logprobs")
        given = list(self._given_texts())
        sequences = [*given, *self._answers()]
        count = sum(each.listed for each in sequences)
        if count < _FEWEST_POSITIONS:
            return CheckResult(self.name, "skipped", f"only {count} positions have logprobs")
        rows = [self._measure(each) for each in sequences if each.listed]
        table = {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}
        return self._judge(table, sum(each.listed for each in given))

    def _answers(self) -> Iterator[_Sequence]:
        session = self.session
        settings = replace(session.task.greedy, num_beams=1, stop=())
        left = _ANSWERED_POSITIONS
        for example in session.examples[:_MOST_ANSWERS]:
            made = self._ask(example.prompt, settings)
            ids = session.task.encode(session.comparator.features.sendable(example.prompt))
            if made.tokens and made.logprobs and self._is_sound(ids, made):
                yield _Sequence(ids, made.tokens[: len(made.logprobs)], made.logprobs)
                left -= len(made.logprobs)
            if left <= 0:
                return

    def _given_texts(self) -> Iterator[_Sequence]:
        """The model is surer of its own words than of anyone's, which makes them an easy test."""
        session = self.session
        if session.task.facts.has_encoder:
            return
        prompts = (example.prompt for example in session.examples)
        texts = [each for each in prompts if isinstance(each, str)][:_GIVEN_POSITIONS]
        left = _GIVEN_POSITIONS
        with progress.counting("Measuring divergence", left, "positions") as advance:
            for text in [*texts, sample_text()]:
                if left > 0 and (found := self._along(text, left, advance)):
                    left -= len(found.tokens)
                    yield found

    def _along(self, text: str, most: int, advance: Advance) -> _Sequence | None:
        session = self.session
        task = session.task
        if session.comparator.features.only_chat:
            return None
        ids = task.encode(text)[: min(most + 1, session.probes.space.room)]
        if len(ids) < 2 or (whole := self._spelling(ids)) is None:
            return None
        made = self._ask(whole, replace(TRIAL_SETTINGS, prompt_logprobs=True))
        if made.prompt_logprobs and len(made.prompt_logprobs) == len(ids) - 1:
            advance(len(ids) - 1)
            return _Sequence(ids[:1], ids[1:], made.prompt_logprobs)
        # An engine that scores no prompt is asked for the token after each start of it.
        steps: Steps = []
        for end in range(1, len(ids)):
            steps.append(self._step_after(ids[:end]))
            advance(1)
        return _Sequence(ids[:1], ids[1:], steps)

    def _step_after(self, ids: list[int]) -> dict[int, float]:
        start = self._spelling(ids)
        # llama.cpp may refuse to give an answer that is only a part of a character.
        with suppress(RequestFailed):
            made = None if start is None else self._ask(start, TRIAL_SETTINGS)
            if made and made.logprobs and self._is_sound(ids, made):
                return made.logprobs[0]
        return {}

    def _spelling(self, ids: list[int]) -> Prompt | None:
        """Return a prompt that has just these tokens, if there is one."""
        task = self.session.task
        if self.session.comparator.features.token_prompts:
            return tuple(ids)
        text = task.tokenizer.decode(ids, skip_special_tokens=True)
        return text if text and task.encode(text) == ids else None

    def _ask(self, prompt: Prompt, settings: Settings) -> Generation:
        """Some engines take their logprobs after the penalties, so there are none."""
        most = self.session.comparator.features.most_logprobs
        plain = replace(settings, logprobs=most, repetition_penalty=1.0, min_new_tokens=0)
        [made] = ask(self.session.client, GenerationRequest((prompt,), plain))
        return made

    def _is_sound(self, ids: list[int], made: Generation) -> bool:
        """Other checks fail an answer that is not, and nothing can be measured along it."""
        named = [*(made.tokens or ()), *(token for step in made.logprobs or () for token in step)]
        is_known = all(0 <= token < self.session.task.facts.vocabulary for token in named)
        return is_known and made.prompt_count in (None, len(ids))

    def _measure(self, sequence: _Sequence) -> dict[str, Array]:
        """Return some figures for each position that has a list."""
        reference = self.session.reference
        prompt, tokens, steps = sequence.prompt, sequence.tokens, sequence.steps
        width = max(1, *map(len, steps))
        listed = np.array([[*step, *[0] * (width - len(step))] for step in steps])
        served = listed_logprobs(steps, width)
        wide = np.zeros((len(steps), min(_WIDE, self.session.task.facts.vocabulary)), int)
        best = reference.score(prompt, tokens, wide, _AS_GIVEN)["top_ids"]
        wanted = np.hstack([listed, best])
        own = reference.score(prompt, tokens, wanted, _AS_GIVEN)["wanted"]
        chosen = np.take_along_axis(
            listed, np.nan_to_num(served, nan=-np.inf).argmax(1)[:, None], 1
        )
        found = {
            "served": divergence(own[:, :width], served),
            "top1": chosen[:, 0] == best[:, 0],
            "unseen": 1 - np.where(np.isnan(served), 0, np.exp(own[:, :width])).sum(1),
        }
        for scheme in self.session.precision.simulated:
            rough = reference.score(prompt, tokens, wanted, _AS_GIVEN, scheme)["wanted"]
            seen = np.where(np.isnan(served), np.nan, rough[:, :width])
            found[scheme] = divergence(own[:, :width], seen)
            found[f"whole {scheme}"] = divergence(own[:, width:], rough[:, width:])
        return {key: values[[bool(step) for step in steps]] for key, values in found.items()}

    def _judge(self, table: Mapping[str, Array], given: int) -> CheckResult:
        """The first `given` positions are those of given text."""
        precision = self.session.precision
        count = len(table["served"])
        random = self.session.run.standard.random("calibration")
        blocks = random.standard_exponential((_DRAWS, count // _BLOCK + 1))
        weights = blocks.repeat(_BLOCK, axis=1)[:, :count]
        drawn = {key: weights @ values / weights.sum(1) for key, values in table.items()}
        multiple = _QUANTISED_MULTIPLE if precision.quantised else _HALF_MULTIPLE
        finest, coarsest = precision.simulated[0], precision.simulated[-1]

        def is_beyond(scheme: str) -> bool:
            allowed = multiple * np.maximum(drawn[scheme], LEAST_DIVERGENCE)
            return _interval(drawn["served"] / allowed)[0] > 1

        figures = _figures(table, drawn, finest)
        figures["kl_on_given_text"] = float(table["served"][:given].mean()) if given else None
        low, high = figures["kl_interval"]
        detail = (
            f"the mean KL divergence is {brief(figures['kl'])} ({brief(low)} to {brief(high)}) "
            f"over {count:,} positions, where the reference with {finest} has "
            f"{brief(figures['simulated_kl'])}; the top token is the same in {figures['top1']:.1%}"
        )
        status: Status = "fail" if is_beyond(coarsest) else "pass"
        unaccounted = []
        if status == "pass" and is_beyond(finest):
            why = f"it diverges more than {finest} explain, as it would with rounded activations"
            unaccounted.append(Unaccounted(_ACTIVATIONS, why))
        hidden = (
            f"The engine's lists leave out {figures['unseen_mass']:.1%} of the probability. With "
            f"that tail, the KL divergence would be about {brief(figures['kl_with_tail'])}."
        )
        reason = f"It has fewer bits than {precision.name}, or some other small fault."
        return CheckResult(
            self.name,
            status,
            detail,
            count,
            sections={"divergence": figures},
            notes=(hidden,) if precision.quantised else (),
            untested=("how the tokens that the engine does not list share their probability",),
            unaccounted=tuple(unaccounted),
            headline=detail if precision.quantised else None,
            diagnosis=Diagnosis("unknown", reason),
        )


def _interval(draws: Array) -> list[float]:
    tail = (1 - CONFIDENCE) / 2
    return list(map(float, np.quantile(draws, [tail, 1 - tail])))


def _figures(table: Mapping[str, Array], drawn: Mapping[str, Array], scheme: str) -> Json:
    mean = {key: float(values.mean()) for key, values in table.items()}
    seen_share = min(mean[scheme] / mean[f"whole {scheme}"], 1) if mean[f"whole {scheme}"] else 1
    return {
        "positions": len(table["served"]),
        "kl": mean["served"],
        "kl_interval": _interval(drawn["served"]),
        "top1": mean["top1"],
        "top1_interval": _interval(drawn["top1"].round(9)),
        "simulated": scheme,
        "simulated_kl": mean[scheme],
        "unseen_mass": max(mean["unseen"], 0),
        "kl_with_tail": mean["served"] / seen_share if seen_share else mean["served"],
    }
