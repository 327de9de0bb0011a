"""What a report says of each side's generations, beyond the task's own metrics."""

import json
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean

from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed
from tritonproof.reports.report import Json, Report
from tritonproof.runners.generation import Generation, Generator
from tritonproof.tasks.generation.task import PromptExample
from tritonproof.validation.generation.oracle import Oracle
from tritonproof.validation.generation.trial import Seen
from tritonproof.validation.quality import parity_check


def add(
    report: Report,
    oracle: Oracle,
    generator: Generator,
    examples: Sequence[PromptExample],
    ours: Sequence[Generation],
    theirs: Sequence[Generation | None],
) -> dict[str, str]:
    """Adds loss, mean length and time to the metrics. Gives the files for the report folder."""
    files, losses = {}, _losses(oracle, generator, examples)
    for side, generations in (("reference", ours), ("served", theirs)):
        metrics, made = report.metrics[side], [each for each in generations if each]
        metrics |= {"loss": fmean(losses[side])} if losses[side] else {}
        if lengths := [each.token_count for each in made if each.token_count is not None]:
            metrics["mean_length"] = fmean(lengths)
        if made and all(each.arrivals for each in made):
            metrics["seconds"] = sum(each.arrivals[-1] for each in made)
        lines = (
            "\\n".join(each.text.replace("\\", "\\\\").splitlines()) if each else ""
            for each in generations
        )
        files[f"{side}.txt"] = "".join(f"{line}\n" for line in lines)
    files["metrics.json"] = (
        json.dumps(report.metrics | {"between": report.agreement}, indent=2) + "\n"
    )
    return files


def _losses(
    oracle: Oracle, generator: Generator, examples: Sequence[PromptExample]
) -> dict[str, list[float]]:
    """The negative logprob of each token of the targets."""
    task, losses = oracle.task, dict[str, list[float]](reference=[], served=[])
    for example in (each for each in examples if each.target):
        ids, encoder = task.encode(example.prompt), task.facts.has_encoder
        target = task.tokenizer(
            text_target=example.target, add_special_tokens=encoder, verbose=False
        )["input_ids"]
        target = target[: task.facts.context - (1 if encoder else len(ids))]
        settings = Settings(forced_token_ids=tuple(target), logprobs=1)
        if not target:
            continue
        losses["reference"] += (
            -oracle.score(ids, target, oracle.own_tokens(ids, target), settings)["wanted"][:, 0]
        ).tolist()
        with suppress(RequestFailed, KeyError):
            steps = (
                generator.generate([example.prompt], settings)[0].logprobs
                if generator.is_ours
                else None
            )
            losses["served"] += [
                -step[token] for token, step in zip(target, steps or (), strict=False)
            ]
    # A loss over other tokens would not be comparable.
    return losses | ({} if len(losses["served"]) == len(losses["reference"]) else {"served": []})


def token_agreement(
    oracle: Oracle, settings: Settings, seen: Sequence[Seen], margin: float
) -> Json | None:
    """How often a served token is the reference's choice, given the served tokens before it."""
    agreed, clusters = [], []
    for each in seen:
        if not (each.served and each.served.tokens and each.worst.passed) or settings.num_beams > 1:
            return None
        ids, tokens = oracle.task.encode(each.prompt), each.served.tokens
        scores = oracle.score(ids, tokens, oracle.own_tokens(ids, tokens), settings)
        agreed.append(float((scores["own"] >= scores["best"]).mean()))
        clusters.append(each.prompt)
    return parity_check(
        "quality", "token_agreement", "reference", ([1.0] * len(agreed), agreed, clusters), margin
    )
