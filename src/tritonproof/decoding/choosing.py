"""From logits to the next token."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .settings import Facts, Settings


def log_softmax(logits: Any) -> Any:
    shifted = logits.astype(np.float32) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def best(scores: Any, count: int) -> Any:
    """The indices of the highest, in falling order."""
    count = min(count, len(scores))
    some = np.argpartition(-scores, count - 1)[:count]
    return some[np.lexsort((some, -scores[some]))]


def reported(logprobs: Any, token: int, count: int) -> list[list[Any]]:
    """[id, logprob] of the token itself, and then of the best."""
    others = (index for index in best(logprobs, count).tolist() if index != token)
    return [[index, float(logprobs[index])] for index in (token, *others)]


def constrained(
    scores: Any, prompt: Sequence[int], tokens: Sequence[int], settings: Settings, facts: Facts
) -> Any:
    scores = scores.astype(np.float32)
    history = [*([facts.start_id or 0] if facts.has_encoder else prompt), *tokens]
    if settings.repetition_penalty != 1:
        seen, penalty = scores[history], settings.repetition_penalty
        scores[history] = np.where(seen < 0, seen * penalty, seen / penalty)
    if size := settings.no_repeat_ngram_size:
        tail = history[len(history) - size + 1 :]
        grams = (history[start : start + size] for start in range(len(history) - size + 1))
        scores[[gram[-1] for gram in grams if gram[:-1] == tail]] = -np.inf
    if len(tokens) < settings.min_new_tokens:
        scores[list(facts.end_ids)] = -np.inf
    for step, forced in (
        (0, facts.forced_first_id),
        (settings.max_new_tokens - 1, facts.forced_last_id),
    ):
        if forced is not None and len(tokens) == step:
            scores[:] = -np.inf
            scores[forced] = 0
    return scores


def choose(scores: Any, settings: Settings, random: Any) -> int:
    if not settings.temperature:
        return int(scores.argmax())
    order = best(scores, settings.top_k or len(scores))
    weights = np.exp((scores[order].astype(np.float64) - scores[order[0]]) / settings.temperature)
    totals = weights.cumsum() / weights.sum()
    kept = min(int(np.searchsorted(totals, settings.top_p)), len(order) - 1)
    return int(order[np.searchsorted(totals, random.random() * totals[kept])])
