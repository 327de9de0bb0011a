"""Choose the next token from a step's logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .settings import Facts, Settings


def log_softmax(logits: Any) -> Any:
    """Return the log-probabilities over the last axis, in fp32."""
    shifted = logits.astype(np.float32) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def best(scores: Any, count: int) -> Any:
    """Return the indices of the highest scores, in falling order."""
    count = min(count, len(scores))
    some = np.argpartition(-scores, count - 1)[:count]
    return some[np.lexsort((some, -scores[some]))]


def reported(logprobs: Any, token: int, count: int) -> list[list[Any]]:
    """Return [id, logprob] for the token itself, and then for the `count` best tokens."""
    others = (index for index in best(logprobs, count).tolist() if index != token)
    return [[index, float(logprobs[index])] for index in (token, *others)]


def constrained(
    scores: Any, prompt: Sequence[int], tokens: Sequence[int], settings: Settings, facts: Facts
) -> Any:
    """Return the scores after the repetition penalty and the rules that ban or force tokens."""
    scores = scores.astype(np.float32)
    history = [*([facts.start_id or 0] if facts.has_encoder else prompt), *tokens]
    if settings.repetition_penalty != 1:
        seen = scores[history]
        penalty = settings.repetition_penalty
        scores[history] = np.where(seen < 0, seen * penalty, seen / penalty)
    if size := settings.no_repeat_ngram_size:
        tail = history[len(history) - size + 1 :]
        grams = (history[start : start + size] for start in range(len(history) - size + 1))
        scores[[gram[-1] for gram in grams if gram[:-1] == tail]] = -np.inf
    if len(tokens) < settings.min_new_tokens:
        scores[list(facts.end_ids)] = -np.inf
    if len(tokens) < len(facts.opening_ids):
        allowed = list(facts.opening_ids[len(tokens)])
        scores[np.setdiff1d(np.arange(len(scores)), allowed)] = -np.inf
    else:
        is_first = len(tokens) == len(facts.opening_ids)
        scores[[*facts.banned_ids, *(facts.banned_first_ids if is_first else ())]] = -np.inf
    for step, forced in (
        (0, facts.forced_first_id),
        (settings.max_new_tokens - 1, facts.forced_last_id),
    ):
        if forced is not None and len(tokens) == step:
            scores[:] = -np.inf
            scores[forced] = 0
    return scores


def choose(scores: Any, settings: Settings, random: Any) -> int:
    """Return the best token, or sample one if the settings have a temperature."""
    if not settings.temperature:
        return int(scores.argmax())
    order = best(scores, settings.top_k or len(scores))
    weights = np.exp((scores[order].astype(np.float64) - scores[order[0]]) / settings.temperature)
    totals = weights.cumsum() / weights.sum()
    kept = min(int(np.searchsorted(totals, settings.top_p)), len(order) - 1)
    return int(order[np.searchsorted(totals, random.random() * totals[kept])])
