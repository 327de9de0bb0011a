"""Keeps the prompts of a saved case, with enough of the reference's answers to replay alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from tokenizers import Tokenizer

from tritonproof.core.chat import Chat
from tritonproof.core.deployment import Deployment, TextConnection, WithCodec
from tritonproof.core.generation import (
    LEAST_LOGPROB,
    EngineFeatures,
    Generation,
    GenerationDefaults,
    GenerationRequest,
    Prompt,
    Steps,
    comparable,
    shared_start,
)
from tritonproof.core.results import Json
from tritonproof.core.rounds import Mode, Round
from tritonproof.decoding.settings import Facts, Settings
from tritonproof.reports.wording import brief
from tritonproof.tasks.generation.prompts import PromptTask
from tritonproof.tensors import Array
from tritonproof.validation.comparison import Difference, contrast
from tritonproof.validation.generation import divergence, turns
from tritonproof.validation.generation.comparator import (
    GenerationComparator,
    refusal_difference,
    round_differences,
)
from tritonproof.validation.generation.reference import DECODE, PREFILL, TEXT
from tritonproof.validation.generation.scoring import prompt_differences
from tritonproof.validation.generation.scripts import connect_generator
from tritonproof.validation.generation.text_only import TextFollower
from tritonproof.validation.request_log import Failure
from tritonproof.validation.saved_case import Put

# How many of the reference's best tokens are kept at each position. No request asks for more.
_RECORDED_LOGPROBS = 24


class _ExpectedAnswer(BaseModel):
    """What the reference gives for one prompt, and what it is known to rule out."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    prompt_ids: list[int]
    tokens: list[int] = []
    # None where other texts may be right too, as when sampling.
    text: str | None = None
    # The text up to each token that was within a near-tie of the reference's choice.
    near_ties: list[str] = []
    prompt_logprobs: Steps = []
    logprobs: Steps = []
    # The same steps after the penalties, which is how some engines report them.
    penalised_logprobs: Steps = []
    # How many of the tokens an engine must have chosen if it gives this text.
    certain: int = 0
    # The text that was served when the case failed, if it was the text that was wrong.
    wrong_text: str | None = None
    # By part, the typical divergence that the model's precision costs the reference.
    simulated: dict[str, float] = {}

    def differences(
        self,
        served: Generation,
        settings: Settings,
        features: EngineFeatures,
        allowed: Mapping[str, float],
    ) -> Iterator[Difference]:
        """Compare a new answer with this one, as far as the two follow the same tokens."""
        yield from prompt_differences(self.prompt_ids, served)
        text = self._as_recorded(served, features)
        if settings.temperature and not features.raw_logprobs:
            steps = []
        elif served.tokens:
            steps = (served.logprobs or [])[: shared_start(self.tokens, served.tokens) + 1]
        else:
            steps = served.steps_along(self.tokens[: self.certain] if text == self.text else [])
        views = (
            [self.logprobs] if features.raw_logprobs else [self.logprobs, self.penalised_logprobs]
        )
        errors: dict[str, float] = {
            PREFILL: _largest_error(self.prompt_logprobs, served.prompt_logprobs or []),
            DECODE: min((_largest_error(view, steps) for view in views if view), default=0.0),
        }
        for part, error in errors.items():
            message = f"{part} logprobs differ by {brief(error)} (allowed {brief(allowed[part])})"
            yield Difference(part, message, error, allowed[part])
        for part, level in self.simulated.items():
            recorded = views if part == DECODE else [self.prompt_logprobs]
            given = steps if part == DECODE else served.prompt_logprobs or []
            if found := [_divergence(view, given) for view in recorded if view and given]:
                yield from divergence.mean_difference(
                    part, min(found, key=np.sum), level, "rounding"
                )
        if served.text == self.wrong_text:
            yield Difference.fault(TEXT, f"it gives {served.text!r:.80}, which was ruled out")
        elif self.text not in (None, text) and not text.startswith(tuple(self.near_ties)):
            yield Difference.fault(TEXT, f"its text {contrast(text, self.text or '')}")

    def _as_recorded(self, served: Generation, features: EngineFeatures) -> str:
        """Return the served text, with what an engine may rightly have changed in it undone."""
        text = comparable(served.text)
        if self.text is None:
            return text
        if served.turn:
            return self.text if turns.holds_text(served, self.text) else text
        if not features.takes_settings and text.strip() == self.text.strip():
            return self.text
        # An engine that decodes the continuation alone loses its leading space.
        is_lost = self.text[:1] == " " != text[:1] and not served.tokens
        return f" {text}" if is_lost else text


class _StoredRound(BaseModel):
    requests: list[GenerationRequest] = Field(min_length=1)
    mode: Mode


class _GenerationIndex(BaseModel):
    settings: Settings
    stated: list[str]
    facts: Facts
    chat: bool = False
    # The entry of the file that holds the tokenizer, as UTF-8 JSON.
    tokenizer: str
    allowed: dict[str, float]
    rounds: list[_StoredRound] = Field(min_length=1)
    expected: list[list[_ExpectedAnswer]]


@dataclass(frozen=True)
class GenerationRecording:
    """Rounds of prompts, with what the reference gives for each prompt of the last round."""

    kind: ClassVar[str] = "generation"

    defaults: GenerationDefaults
    rounds: Sequence[Round]
    expected: list[list[_ExpectedAnswer]]
    allowed: dict[str, float]

    @classmethod
    def of(
        cls, failure: Failure, rounds: Sequence[Round], comparator: GenerationComparator
    ) -> "GenerationRecording":
        """Record rounds that show the failure, at the tolerances that it was judged by."""
        failed = failure.comparison
        allowed: dict[str, float] = {
            part: comparator.tolerances.allowed(part) for part in (PREFILL, DECODE)
        }
        allowed |= {
            d.part: d.allowed for d in failed.differences if d.part in allowed and d.allowed
        }
        tie = 2 * allowed[DECODE]
        # No one position of a quantised engine is judged.
        if comparator.simulation and comparator.tolerances.precision.quantised:
            allowed = dict.fromkeys(allowed, -LEAST_LOGPROB)
        expected = []
        for request in rounds[-1].requests:
            answers = [] if request.must_fail else _expect(request, comparator, tie)
            # Only a choice that the reference ruled out is wrong whenever it comes again.
            ruled_out = failed.worst.near_tie or failed.worst.is_wrong_text
            if ruled_out and request == failed.request and len(answers) == 1:
                answers[0].wrong_text = failed.answer.text
            expected.append(answers)
        return cls(comparator.reference.task.defaults, rounds, expected, allowed)

    def store(self, put: Put) -> Json:
        tokenizer = np.frombuffer(self.defaults.tokenizer.to_str().encode(), np.uint8)
        return _GenerationIndex(
            settings=self.defaults.settings,
            stated=sorted(self.defaults.stated),
            facts=self.defaults.facts,
            chat=self.defaults.chat,
            tokenizer=put(tokenizer),
            allowed=self.allowed,
            rounds=[_StoredRound(requests=list(r.requests), mode=r.mode) for r in self.rounds],
            expected=self.expected,
        ).model_dump() | {"facts": self.defaults.facts.stored()}

    @classmethod
    def restore(cls, index: Json, entries: Mapping[str, Array]) -> "GenerationRecording":
        stored = _GenerationIndex.model_validate(
            index | {"facts": Facts.from_stored(index["facts"])}
        )
        wanted = [0 if each.must_fail else len(each.prompts) for each in stored.rounds[-1].requests]
        if list(map(len, stored.expected)) != wanted or stored.allowed.keys() != {PREFILL, DECODE}:
            raise ValueError("it lacks an expected answer or a tolerance")
        tokenizer = Tokenizer.from_buffer(entries[stored.tokenizer].tobytes())
        defaults = GenerationDefaults(
            stored.settings, frozenset(stored.stated), tokenizer, stored.facts, stored.chat
        )
        rounds = [Round(each.requests, each.mode) for each in stored.rounds]
        return cls(defaults, rounds, stored.expected, stored.allowed)

    def connect(self, deployment: Deployment, with_codec: WithCodec | None) -> TextConnection:
        return connect_generator(deployment, self.defaults, with_codec)

    def replay(self, connection: TextConnection) -> Difference:
        for round in self.rounds:
            outcomes = connection.send(round)
        features = connection.generator.features
        found = [Difference(TEXT), *round_differences(round, outcomes, features)]
        for request, expected, outcome in zip(round.requests, self.expected, outcomes, strict=True):
            if refusal := refusal_difference(request, outcome):
                found.append(refusal)
            elif isinstance(outcome, list):
                for prompt, own, served in zip(request.prompts, expected, outcome, strict=True):
                    if isinstance(prompt, Chat) and prompt.is_constrained and served.turn:
                        found += (
                            () if prompt.must_call else prompt_differences(own.prompt_ids, served)
                        )
                        found += turns.constraint_differences(prompt, served)
                    else:
                        found += own.differences(served, request.settings, features, self.allowed)
        return max(found, key=lambda each: each.ratio)


def _expect(
    request: GenerationRequest, comparator: GenerationComparator, tie: float
) -> list[_ExpectedAnswer]:
    task = comparator.reference.task
    request = replace(request, prompts=tuple(map(comparator.features.sendable, request.prompts)))
    if comparator.simulation or not comparator.tolerances.precision.quantised:
        return [
            _from_reference(each, request.settings, comparator, tie) for each in request.prompts
        ]
    # Our own quantised model is held to its own files, or else only to the prompt's ids.
    made = comparator.from_own_files(request)
    if made is None:
        return [_ExpectedAnswer(prompt_ids=_token_ids(prompt, task)) for prompt in request.prompts]
    return [
        _ExpectedAnswer(
            prompt_ids=_token_ids(prompt, task),
            tokens=local.tokens or [],
            text=comparable(local.text),
            prompt_logprobs=local.prompt_logprobs or [],
            logprobs=local.logprobs or [],
        )
        for prompt, local in zip(request.prompts, made, strict=True)
    ]


def _from_reference(
    prompt: Prompt, settings: Settings, comparator: GenerationComparator, tie: float
) -> _ExpectedAnswer:
    reference = comparator.reference
    task = reference.task
    ids = task.encode(prompt)
    greedy = replace(settings, temperature=0.0)
    tokens = list(settings.forced_token_ids) or reference.generate(prompt, greedy)[0].tokens or [0]
    own = reference.own_tokens(ids, tokens, whole=settings.prompt_logprobs)[:, :1]

    def recorded(penalised: bool) -> Steps:
        wanted = own.repeat(_RECORDED_LOGPROBS, axis=1)
        scores = reference.score(ids, tokens, wanted, greedy, penalised=penalised)
        columns = (scores["top_ids"], scores["top"], own[:, 0], scores["wanted"][:, 0])
        return [
            {**dict(zip(best, logprobs, strict=True)), token: logprob}
            for best, logprobs, token, logprob in zip(*(c.tolist() for c in columns), strict=True)
        ]

    steps = recorded(penalised=False)
    penalised = recorded(penalised=True)[-len(tokens) :]
    decoded = steps[-len(tokens) :]
    near_ties = [
        comparable(task.text_of(ids, [*tokens[:at], other]))
        for at, (token, step) in enumerate(zip(tokens, penalised, strict=True))
        for other, logprob in step.items()
        if other != token and abs(logprob - step[token]) <= tie
    ]
    text = comparable(reference.text(ids, tokens, settings))
    precision = comparator.tolerances.precision
    may_differ = precision.quantised or (settings.num_beams > 1 and not precision.is_full)
    simulated: dict[str, float] = {}
    if simulation := comparator.simulation:
        places = np.arange(len(steps))
        parts = {PREFILL: places[: -len(tokens)], DECODE: places[-len(tokens) :]}
        for part, among in parts.items():
            if among.size:
                simulated[part] = simulation.most_on(ids, tokens, settings.prompt_logprobs, among)
    return _ExpectedAnswer(
        prompt_ids=_token_ids(prompt, task),
        tokens=tokens,
        text=None if settings.temperature or may_differ else text,
        near_ties=[each for each in near_ties if not text.startswith(each)],
        prompt_logprobs=steps[: -len(tokens)],
        logprobs=decoded,
        penalised_logprobs=penalised if penalised != decoded else [],
        certain=len(TextFollower(reference, ids, greedy, tie).certain(tokens, text)),
        simulated=simulated,
    )


def _token_ids(prompt: Prompt, task: PromptTask) -> list[int]:
    return task.encode(prompt) if task.prompts.has_token_ids else []


def _divergence(recorded: Steps, served: Steps) -> Array:
    """A served token that was not recorded counts among the rest."""
    pairs = list(zip(recorded, served, strict=False))
    shared = [{token: step[token] for token in step if token in own} for own, step in pairs]
    expected = [
        {token: own[token] for token in step} for (own, _), step in zip(pairs, shared, strict=True)
    ]
    tables = (
        divergence.listed_logprobs(each, _RECORDED_LOGPROBS + 1) for each in (expected, shared)
    )
    return divergence.divergence(*tables)


def _largest_error(recorded: Steps, served: Steps) -> float:
    return max(map(_step_error, recorded, served), default=0.0)


def _step_error(recorded: Mapping[int, float], served: Mapping[int, float]) -> float:
    """A served token that was not recorded can be no likelier than the last of the best."""
    bound = sorted(recorded.values(), reverse=True)[:_RECORDED_LOGPROBS][-1]
    errors = (
        abs(logprob - recorded[token]) if token in recorded else max(logprob - bound, 0)
        for token, logprob in served.items()
    )
    return max((math.inf if math.isnan(error) else error for error in errors), default=0.0)
