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
    """Return the scores after the penalties, bans and forced tokens, in transformers' order."""
    scores = scores.astype(np.float32)
    # How many tokens follow those with which the model must open.
    count = len(tokens) - len(facts.opening_ids)
    if count < 0:
        allowed = facts.opening_ids[len(tokens)]
        return np.where(np.isin(np.arange(len(scores)), allowed), scores, -np.inf)
    history = [*([facts.start_id or 0] if facts.has_encoder else prompt), *tokens]
    ends = list(facts.end_ids)

    _penalise(scores, prompt, history, settings, facts)
    too_short = not settings.min_new_tokens and len(history) < facts.min_length
    if too_short or count < settings.min_new_tokens:
        scores[ends] = -np.inf
    if len(history) == 1:
        _force(scores, facts.forced_first_id)
    if len(tokens) == settings.max_new_tokens - 1:
        _force(scores, facts.forced_last_id)
    if facts.remove_invalid_values:
        scores = np.nan_to_num(scores)
    if facts.exponential_decay_length_penalty:
        start, factor = facts.exponential_decay_length_penalty
        if count > start:
            sizes = np.abs(np.nan_to_num(scores[ends], neginf=0))
            scores[ends] += sizes * (np.float64(factor) ** (count - start) - 1)
    scores[list(facts.banned_ids)] = -np.inf
    after_forced_first = facts.forced_first_id is not None and len(history) - count == 1
    if count == int(after_forced_first):
        scores[list(facts.banned_first_ids)] = -np.inf
    return log_softmax(scores) if facts.renormalize_logits else scores


def _penalise(
    scores: Any, prompt: Sequence[int], history: list[int], settings: Settings, facts: Facts
) -> None:
    """Apply the rules that depend on which tokens came before."""
    for ids, bias in facts.sequence_bias:
        if _ends_with(history, ids[:-1]):
            scores[ids[-1]] += bias
    _scale_down(scores, list(prompt), 1 / facts.encoder_repetition_penalty)
    _scale_down(scores, history, settings.repetition_penalty)
    banned = [
        *_ngrams(history, settings.no_repeat_ngram_size),
        *_ngrams(prompt, facts.encoder_no_repeat_ngram_size),
        *facts.bad_words_ids,
    ]
    scores[[ids[-1] for ids in banned if _ends_with(history, ids[:-1])]] = -np.inf


def _scale_down(scores: Any, ids: list[int], penalty: float) -> None:
    if penalty != 1:
        seen = scores[ids]
        scores[ids] = np.where(seen < 0, seen * penalty, seen / penalty)


def _ngrams(ids: Sequence[int], size: int) -> list[Sequence[int]]:
    return [ids[start : start + size] for start in range(len(ids) - size + 1)] if size else []


def _ends_with(history: list[int], ids: Sequence[int]) -> bool:
    return not ids or history[-len(ids) :] == list(ids)


def _force(scores: Any, token: int | None) -> None:
    if token is not None:
        scores[:] = -np.inf
        scores[token] = 0


def choose(scores: Any, settings: Settings, random: Any) -> int:
    """Return the best token, or sample one if the settings have a temperature."""
    if not settings.temperature:
        return int(scores.argmax())
    order = best(scores, settings.top_k or len(scores))
    weights = np.exp((scores[order].astype(np.float64) - scores[order[0]]) / settings.temperature)
    totals = weights.cumsum() / weights.sum()
    kept = min(int(np.searchsorted(totals, settings.top_p)), len(order) - 1)
    return int(order[np.searchsorted(totals, random.random() * totals[kept])])
