"""Measures what a report says of each side's generations, beyond the task's own metrics."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

from tritonproof.core.check_names import CheckName
from tritonproof.core.generation import Generation, Generator
from tritonproof.core.results import CheckResult
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed
from tritonproof.validation.generation.reference import GenerationReference
from tritonproof.validation.quality.scores import ScorePairs, Scores, parity_check


def with_figures(
    result: CheckResult,
    scores: Scores,
    reference: GenerationReference,
    generator: Generator,
    examples: Sequence[Any],
) -> CheckResult:
    """Add each side's loss, mean length and time to the metrics, and its texts as files."""
    losses = _losses(reference, generator, examples)
    metrics = {}
    files = {}
    for side, generations in (("reference", scores.reference), ("served", scores.served)):
        made = [each for each in generations if each]
        own = metrics[side] = dict(scores.metrics[side])
        if losses[side]:
            own["loss"] = fmean(losses[side])
        if lengths := [each.token_count for each in made if each.token_count is not None]:
            own["mean_length"] = fmean(lengths)
        if made and all(each.arrivals for each in made):
            own["seconds"] = sum(each.arrivals[-1] for each in made)
        lines = (
            "\\n".join(each.text.replace("\\", "\\\\").splitlines()) if each else ""
            for each in generations
        )
        files[f"{side}.txt"] = "".join(f"{line}\n" for line in lines)
    files["metrics.json"] = json.dumps(metrics | {"between": scores.agreement}, indent=2) + "\n"
    return replace(result, sections={**result.sections, "metrics": metrics}, files=files)


def _losses(
    reference: GenerationReference, generator: Generator, examples: Sequence[Any]
) -> dict[str, list[float]]:
    """Return each side's negative logprob for each token of the targets."""
    task = reference.task
    losses: dict[str, list[float]] = {"reference": [], "served": []}
    for example in (each for each in examples if each.target):
        ids = task.encode(example.prompt)
        encoder = task.facts.has_encoder
        target = task.tokenizer(
            text_target=example.target, add_special_tokens=encoder, verbose=False
        )["input_ids"]
        target = target[: task.facts.context - (1 if encoder else len(ids))]
        settings = Settings(forced_token_ids=tuple(target), logprobs=1)
        if not target:
            continue
        scores = reference.score(ids, target, reference.own_tokens(ids, target), settings)
        losses["reference"] += (-scores["wanted"][:, 0]).tolist()
        if not generator.features.forced_tokens:
            continue
        with suppress(RequestFailed, KeyError):
            steps = generator.generate([example.prompt], settings)[0].logprobs or []
            losses["served"] += [-step[token] for token, step in zip(target, steps, strict=False)]
    # A loss over other tokens would not be comparable.
    return losses | ({} if len(losses["served"]) == len(losses["reference"]) else {"served": []})


def token_agreement(
    reference: GenerationReference,
    settings: Settings,
    examples: Sequence[Any],
    served: Sequence[Generation | None],
    margin: float,
) -> CheckResult | None:
    """Judge how often a served token is the reference's choice, given the tokens before it.

    Return None for beam search, and for an engine that gives no token ids.
    """
    agreed = []
    for example, made in zip(examples, served, strict=True):
        if not (made and made.tokens) or settings.num_beams > 1:
            return None
        ids = reference.task.encode(example.prompt)
        scores = reference.score(ids, made.tokens, reference.own_tokens(ids, made.tokens), settings)
        agreed.append(float((scores["own"] >= scores["best"]).mean()))
    prompts = [example.prompt for example in examples]
    pairs = ScorePairs("token_agreement", [1.0] * len(agreed), agreed, prompts)
    return parity_check(CheckName.QUALITY, "reference", pairs, margin)
