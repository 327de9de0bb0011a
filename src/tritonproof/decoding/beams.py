"""Search with beams, stopping and ranking by the same rules as transformers' `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import choosing
from .graphs import Batch
from .settings import Facts, Settings
from .spelling import Speller


@dataclass(frozen=True)
class Beam:
    """One continuation of the prompt, and its score."""

    score: float
    tokens: tuple[int, ...] = ()
    logprobs: tuple[Any, ...] = ()


def search(
    batch: Batch,
    logits: Any,
    prompt: Sequence[int],
    settings: Settings,
    facts: Facts,
    speller: Speller,
) -> Beam:
    """Return the best continuation. `batch` holds one prompt, and `logits` follow that prompt."""
    # A model's opening tokens are chosen one by one, and count for no beam.
    start = Beam(0.0)
    for _ in facts.opening_ids:
        logprobs = choosing.log_softmax(logits[0])
        token = int(choosing.constrained(logprobs, prompt, start.tokens, settings, facts).argmax())
        start = _extended(start, token, 0.0, logprobs, settings)
        if len(start.tokens) == settings.max_new_tokens:
            return start
        logits = batch.step([token])

    width = settings.num_beams
    most = settings.max_new_tokens - len(start.tokens)
    running = [start]
    finished = list[Beam]()
    for length in range(1, most + 1):
        logprobs = choosing.log_softmax(logits)
        totals = np.stack(
            [
                choosing.constrained(row, prompt, beam.tokens, settings, facts)
                + np.float32(beam.score)
                for row, beam in zip(logprobs, running, strict=True)
            ]
        )
        # So many, that enough go on even if every beam's best are end tokens.
        ranked = choosing.best(totals.ravel(), max(2, 1 + len(facts.end_ids)) * width)
        parents = []
        going = list[Beam]()
        for rank, index in enumerate(ranked[np.isfinite(totals.ravel()[ranked])].tolist()):
            parent, token = divmod(index, totals.shape[1])
            score = float(totals[parent, token])
            beam = _extended(running[parent], token, score, logprobs[parent], settings)
            ends = token in facts.end_ids or length == most
            if ends or speller.completes_stop_string(prompt, beam.tokens):
                if rank < width:
                    finished.append(replace(beam, score=score / length**settings.length_penalty))
            elif len(going) < width:
                going.append(beam)
                parents.append(parent)
        finished = sorted(finished, key=lambda beam: -beam.score)[:width]
        is_full = len(finished) == width
        if not going or (is_full and _is_settled(going[0], finished[-1], length, most, settings)):
            break
        running = going
        batch.take(parents, same_prompt=True)
        logits = batch.step([beam.tokens[-1] for beam in running])
    if not finished:
        raise ValueError("no beam has a finite score")
    return finished[0]


def _extended(beam: Beam, token: int, score: float, logprobs: Any, settings: Settings) -> Beam:
    step = [choosing.reported(logprobs, token, settings.logprobs)] if settings.logprobs else []
    return Beam(score, (*beam.tokens, token), (*beam.logprobs, *step))


def _is_settled(
    best_running: Beam, worst_finished: Beam, length: int, most: int, settings: Settings
) -> bool:
    is_patient = settings.early_stopping == "never" and settings.length_penalty > 0
    hope = best_running.score / (most if is_patient else length) ** settings.length_penalty
    return settings.early_stopping is True or hope <= worst_finished.score
