"""Search with beams, stopping and ranking by the same rules as transformers' `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import choosing
from .graphs import Batch
from .settings import Facts, Settings


@dataclass(frozen=True)
class Beam:
    """One continuation of the prompt, and its score."""

    score: float
    tokens: tuple[int, ...] = ()
    logprobs: tuple[Any, ...] = ()


def search(
    batch: Batch, logits: Any, prompt: Sequence[int], settings: Settings, facts: Facts
) -> Beam:
    """Return the best continuation. `batch` holds one prompt, and `logits` follow that prompt."""
    width = settings.num_beams
    running = [Beam(0.0)]
    finished = list[Beam]()
    for length in range(1, settings.max_new_tokens + 1):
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
            ends = token in facts.end_ids or length == settings.max_new_tokens
            if (rank if ends else len(going)) >= width:
                continue
            score = float(totals[parent, token])
            step = (
                [choosing.reported(logprobs[parent], token, settings.logprobs)]
                if settings.logprobs
                else []
            )
            path = (*running[parent].tokens, token), (*running[parent].logprobs, *step)
            if ends:
                finished.append(Beam(score / length**settings.length_penalty, *path))
            else:
                going.append(Beam(score, *path))
                parents.append(parent)
        finished = sorted(finished, key=lambda beam: -beam.score)[:width]
        if not going or (len(finished) == width and _is_settled(going[0], finished[-1], settings)):
            break
        running = going
        batch.take(parents, same_prompt=True)
        logits = batch.step([beam.tokens[-1] for beam in running])
    if not finished:
        raise ValueError("no beam has a finite score")
    return finished[0]


def _is_settled(best_running: Beam, worst_finished: Beam, settings: Settings) -> bool:
    patient = settings.early_stopping == "never" and settings.length_penalty > 0
    length = settings.max_new_tokens if patient else len(best_running.tokens)
    hope = best_running.score / length**settings.length_penalty
    return settings.early_stopping is True or hope <= worst_finished.score
