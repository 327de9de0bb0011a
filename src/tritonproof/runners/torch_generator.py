"""Generates with a transformers model, and scores any tokens with it in passes with no cache."""

import time
from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np
import torch
import transformers

from tritonproof.core.generation import LEAST_LOGPROB, DecodingRules
from tritonproof.runners.generation_rules import LibraryRules, generate_options, overriding_limits
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.tensors import Arrays

# A server may round the sum of probabilities to the other side of top_p.
_TOP_P_SLACK = 0.02


def generate(
    runner: TorchRunner,
    rules: DecodingRules,
    source: Arrays,
    stops: Callable[[list[int]], bool],
    count: int = 1,
) -> Arrays:
    """Return `count` samples as rows that are filled up with -1, and the seconds that they took."""
    settings = rules.settings
    model = runner.module
    inputs = _on_device(model, source)
    start = 1 if rules.facts.has_encoder else inputs["input_ids"].shape[1]

    def stopped(sequences: Any, _scores: Any, **_: Any) -> Any:
        return torch.tensor([stops(row[start:]) for row in sequences.tolist()], device=model.device)

    options = generate_options(rules, start) | {"num_return_sequences": count}
    started = time.perf_counter()
    with runner.running(), overriding_limits(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed or 0)
        sequences = model.generate(
            **inputs, **options, stopping_criteria=transformers.StoppingCriteriaList([stopped])
        )
    tokens = sequences[:, start : start + settings.max_new_tokens].cpu().numpy().copy()
    end_ids = _end_ids(model)
    for row in tokens:
        ends = (n for n in range(1, len(row)) if row[n - 1] in end_ids or stops(row[:n].tolist()))
        row[next(ends, len(row)) :] = -1
    return {"tokens": tokens, "seconds": np.array(time.perf_counter() - started)}


def _end_ids(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [] if ends is None else np.ravel(ends).tolist()


def _on_device(model: Any, source: Arrays) -> dict[str, Any]:
    return {
        name: torch.tensor(
            a, device=model.device, dtype=model.dtype if a.dtype.kind == "f" else None
        )
        for name, a in source.items()
    }


def score(runner: TorchRunner, rules: DecodingRules, draw: int, inputs: Arrays) -> Arrays:
    """Score `tokens` as the continuation of the prompt, which the other inputs hold.

    `wanted` holds token ids for each of the last positions. The result has their logprobs, the
    best logprobs there, the magnitude of the logits, and how each of `tokens` stands among its
    rivals after any penalties.
    """
    facts = rules.facts
    settings = rules.settings
    model = runner.module
    source = _on_device(model, inputs)
    tokens = source.pop("tokens")
    wanted = source.pop("wanted")
    before = tokens.new_tensor([facts.start_id]) if facts.has_encoder else source["input_ids"][0]
    sequence = torch.cat([before, tokens])[None]
    with runner.running(draw):
        if facts.has_encoder:
            source["encoder_outputs"] = model.get_encoder()(**source)
            # Whisper refuses to be given both.
            source.pop("input_features", None)
        logits = _logits(model, rules, source, sequence[:, :-1], len(wanted))
        library = None if settings.forced_token_ids else LibraryRules.of(model, rules, source)
    wide = torch.promote_types(logits.dtype, torch.float32)
    logits = logits.to(wide, copy=rules.penalised_logprobs)
    scale = _scale(logits)
    standings = []
    if library:
        for n, row in enumerate(logits[len(wanted) - len(tokens) :]):
            history = sequence[:, : len(before) + n]
            # Beam search applies its penalties to logprobs, and the other searches to logits.
            scores = row.log_softmax(0) if settings.num_beams > 1 else row.clone()
            scores = library.apply(history, scores[None])
            standings.append(_standing(rules, history, int(tokens[n]), scores))
            if rules.penalised_logprobs:
                row.copy_(scores[0])
    totals = logits.logsumexp(dim=1, keepdim=True)
    top = logits.topk(min(wanted.shape[1], logits.shape[1]), dim=1)
    results = {
        "wanted": (logits.gather(1, wanted) - totals).clamp(min=LEAST_LOGPROB),
        "top": (top.values - totals).clamp(min=LEAST_LOGPROB),
        "top_ids": top.indices,
        "scale": scale,
    }
    arrays = {name: tensor.cpu().numpy() for name, tensor in results.items()}
    table = np.array(standings, float).reshape(-1, 4)
    return arrays | dict(zip(("own", "least", "best", "best_id"), table.T, strict=True))


def _logits(model: Any, rules: DecodingRules, source: Any, fed: Any, count: int) -> Any:
    """Return the logits at the last `count` positions of `fed`, as decoding meets them."""
    if rules.facts.has_encoder:
        output = model(**source, decoder_input_ids=fed, use_cache=False)
        return output.logits[0, -count:]
    # The logits of a whole long prompt would take gigabytes.
    can_keep = "logits_to_keep" in signature(model.forward).parameters

    def last(ids: Any, kept: int) -> Any:
        keep = {"logits_to_keep": kept} if can_keep else {}
        return model(input_ids=ids, use_cache=False, **keep).logits[0, -kept:]

    switch = rules.facts.rope_switch
    if switch is None or not source["input_ids"].shape[1] <= switch < fed.shape[1]:
        return last(fed, count)
    # The steps before the switch were decoded while the sequence was still short.
    late = fed.shape[1] - switch
    return torch.cat([last(fed[:, :switch], count - late), last(fed, late)])


def _scale(logits: Any) -> Any:
    """Return the magnitude of the logits. Masked ones are left out, since they are not rounded."""
    sizes = []
    for rows in logits.split(64):
        best = rows.amax(dim=1, keepdim=True)
        live = rows.where(rows > best + LEAST_LOGPROB, torch.nan)
        sizes += [best.abs().max(), live.nanmean(dim=1).abs().max()]
    return torch.stack(sizes).max()


def _standing(rules: DecodingRules, history: Any, token: int, scores: Any) -> list[float]:
    """Return the token's score, the least that could be chosen, and the best with its id."""
    settings = rules.settings
    ends = rules.facts.end_ids
    kept = scores / (settings.temperature or 1)
    if settings.top_k or not settings.temperature:
        count = settings.top_k if settings.temperature else 1
        kept = transformers.TopKLogitsWarper(count)(history, kept)
    if settings.temperature and settings.top_p + _TOP_P_SLACK < 1:
        kept = transformers.TopPLogitsWarper(settings.top_p + _TOP_P_SLACK)(history, kept)
    # An engine that leaves the end token out does not say which of them it was.
    own = scores[0, list(ends) if token in ends else [token]].max()
    least = scores[kept.isfinite()].min() if kept.isfinite().any() else torch.nan
    return [float(own), float(least), float(scores.max()), int(scores.argmax())]
