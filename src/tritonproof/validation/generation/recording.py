"""Keeps the prompts of a saved case, with enough of the reference's answers to replay alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from tokenizers import Tokenizer

from tritonproof.core.deployment import Deployment, TextConnection, WithCodec
from tritonproof.core.generation import (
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
from tritonproof.validation.generation.comparator import GenerationComparator, refusal_difference
from tritonproof.validation.generation.reference import DECODE, PREFILL, TEXT
from tritonproof.validation.generation.sampling import sampling_problems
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

    def differences(
        self,
        served: Generation,
        settings: Settings,
        features: EngineFeatures,
        allowed: Mapping[str, float],
    ) -> Iterator[Difference]:
        """Compare a new answer with this one, as far as the two follow the same tokens."""
        yield from prompt_differences(self.prompt_ids, served)
        text = comparable(served.text)
        # An engine that decodes the continuation alone loses its leading space.
        if self.text and self.text[0] == " " != text[:1] and not served.tokens:
            text = f" {text}"
        if not features.takes_settings and self.text and text.strip() == self.text.strip():
            text = self.text
        if settings.temperature and not features.raw_logprobs:
            steps = []
        elif served.tokens:
            steps = (served.logprobs or [])[: shared_start(self.tokens, served.tokens) + 1]
        else:
            steps = served.steps_along(self.tokens[: self.certain] if text == self.text else [])
        views = (
            [self.logprobs] if features.raw_logprobs else [self.logprobs, self.penalised_logprobs]
        )
        errors = {
            PREFILL: _largest_error(self.prompt_logprobs, served.prompt_logprobs or []),
            DECODE: min((_largest_error(view, steps) for view in views if view), default=0.0),
        }
        for part, error in errors.items():
            message = f"{part} logprobs differ by {brief(error)} (allowed {brief(allowed[part])})"
            yield Difference(part, message, error, allowed[part])
        if served.text == self.wrong_text:
            yield Difference.fault(TEXT, f"it gives {served.text!r:.80}, which was ruled out")
        elif self.text not in (None, text) and not text.startswith(tuple(self.near_ties)):
            yield Difference.fault(TEXT, f"its text {contrast(text, self.text or '')}")


class _StoredRound(BaseModel):
    requests: list[GenerationRequest] = Field(min_length=1)
    mode: Mode


class _GenerationIndex(BaseModel):
    settings: Settings
    stated: list[str]
    facts: Facts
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
        expected = []
        for request in rounds[-1].requests:
            answers = [] if request.must_fail else _expect(request, comparator, 2 * allowed[DECODE])
            # Only a choice that the reference ruled out is wrong whenever it comes again.
            ruled_out = failed.worst.near_tie and request == failed.request
            if ruled_out and len(answers) == 1:
                answers[0].wrong_text = failed.answer.text
            expected.append(answers)
        return cls(comparator.reference.task.defaults, rounds, expected, allowed)

    def store(self, put: Put) -> Json:
        tokenizer = np.frombuffer(self.defaults.tokenizer.to_str().encode(), np.uint8)
        return _GenerationIndex(
            settings=self.defaults.settings,
            stated=sorted(self.defaults.stated),
            facts=self.defaults.facts,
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
            stored.settings, frozenset(stored.stated), tokenizer, stored.facts
        )
        rounds = [Round(each.requests, each.mode) for each in stored.rounds]
        return cls(defaults, rounds, stored.expected, stored.allowed)

    def connect(self, deployment: Deployment, with_codec: WithCodec | None) -> TextConnection:
        return connect_generator(deployment, self.defaults, with_codec)

    def replay(self, connection: TextConnection) -> Difference:
        for round in self.rounds:
            outcomes = connection.send(round)
        features = connection.generator.features
        problems = sampling_problems(round.requests, outcomes, features)
        found = [Difference.fault(TEXT, problem) for problem in problems]
        for request, expected, outcome in zip(round.requests, self.expected, outcomes, strict=True):
            if refusal := refusal_difference(request, outcome):
                found.append(refusal)
            elif isinstance(outcome, list):
                for own, served in zip(expected, outcome, strict=True):
                    found += own.differences(served, request.settings, features, self.allowed)
        return max(found, key=lambda each: each.ratio)


def _expect(
    request: GenerationRequest, comparator: GenerationComparator, tie: float
) -> list[_ExpectedAnswer]:
    task = comparator.reference.task
    if not comparator.tolerances.precision.quantised:
        return [
            _from_reference(each, request.settings, comparator, tie) for each in request.prompts
        ]
    # A quantised model is held to its own files, or else only to the prompt's ids.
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
    beams_may_differ = settings.num_beams > 1 and not comparator.tolerances.precision.is_full
    return _ExpectedAnswer(
        prompt_ids=_token_ids(prompt, task),
        tokens=tokens,
        text=None if settings.temperature or beams_may_differ else text,
        near_ties=[each for each in near_ties if not text.startswith(each)],
        prompt_logprobs=steps[: -len(tokens)],
        logprobs=decoded,
        penalised_logprobs=penalised if penalised != decoded else [],
        certain=len(TextFollower(reference, ids, greedy, tie).certain(tokens, text)),
    )


def _token_ids(prompt: Prompt, task: PromptTask) -> list[int]:
    return task.encode(prompt) if task.prompts.has_token_ids else []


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
