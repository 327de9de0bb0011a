"""Finds the faults that show only in several samples together."""

import math
from collections.abc import Iterator, Sequence

from tritonproof.core.deployment import TextOutcome
from tritonproof.core.generation import EngineFeatures, Generation, GenerationRequest
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed

_TOO_UNLIKELY = 1e-5


def sampling_problems(
    requests: Sequence[GenerationRequest], outcomes: Sequence[TextOutcome], features: EngineFeatures
) -> Iterator[str]:
    """Describe what is wrong with the sampled answers of one round, taken together."""
    distinct: dict[GenerationRequest, Generation] = {}
    for request, outcome in zip(requests, outcomes, strict=True):
        if request.settings.temperature and not isinstance(outcome, RequestFailed):
            first = distinct.setdefault(request, outcome[0])
            # Another engine's batches may change its rounding, and so what a seed gives.
            if features.exact_seeds and first.text != outcome[0].text:
                yield "one seed gave two different samples"
    chances = [_chance_of_greedy(made, request.settings) for request, made in distinct.items()]
    if None not in chances and math.prod(filter(None, chances)) < _TOO_UNLIKELY:
        yield "it chose the best token every time, at a temperature"


def _chance_of_greedy(made: Generation, settings: Settings) -> float | None:
    """Bound the chance of a sample in which every token was the best. Return None for others."""
    chance = 1.0
    for token, step in zip(made.tokens or (), made.logprobs or (), strict=False):
        best, second, *_ = [*sorted(step.values(), reverse=True), -math.inf]
        if step.get(token) != best:
            return None
        share = 1 / (1 + math.exp((second - best) / settings.temperature))
        chance *= share if share < settings.top_p else 1
    return chance
