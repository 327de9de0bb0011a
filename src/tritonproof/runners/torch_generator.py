"""A transformers model that generates, and that scores tokens in one pass with no cache."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from tritonproof.decoding.settings import Facts, Settings
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.tensors import Arrays

# A server may round the sum of probabilities to the other side of top_p.
_TOP_P_SLACK = 0.02


def generate(
    runner: TorchRunner,
    facts: Facts,
    settings: Settings,
    prompt: Sequence[int],
    stops: Callable[[list[int]], bool],
    count: int = 1,
) -> Arrays:
    """`count` samples, as rows that are filled up with -1; and the seconds that they took."""
    model = runner.module
    # Whatever the settings leave unsaid must not come from the model's own config.
    model.generation_config = transformers.GenerationConfig()
    ids = torch.tensor([list(prompt)], device=model.device)
    start = 1 if facts.has_encoder else len(prompt)

    def stopped(sequences: Any, _scores: Any, **_: Any) -> Any:
        return torch.tensor([stops(row[start:]) for row in sequences.tolist()], device=model.device)

    started = time.perf_counter()
    with runner.running(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed or 0)
        sequences = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            generation_config=_config(facts, settings, count),
            stopping_criteria=transformers.StoppingCriteriaList([stopped] if settings.stop else []),
        )
    tokens = sequences[:, start:].cpu().numpy().copy()
    for row in tokens:
        ends = (
            n
            for n in range(1, len(row))
            if row[n - 1] in facts.end_ids or (settings.stop and stops(row[:n].tolist()))
        )
        row[next(ends, len(row)) :] = -1
    return {"tokens": tokens, "seconds": np.array(time.perf_counter() - started)}


def _config(facts: Facts, settings: Settings, count: int) -> Any:
    shared = (
        "max_new_tokens",
        "min_new_tokens",
        "repetition_penalty",
        "no_repeat_ngram_size",
        "num_beams",
    )
    keys = [*shared, *(("length_penalty", "early_stopping") if settings.num_beams > 1 else ())]
    keys += ["temperature", "top_k", "top_p"] if settings.temperature else []
    return transformers.GenerationConfig(
        **{key: getattr(settings, key) for key in keys},
        do_sample=bool(settings.temperature),
        num_return_sequences=count,
        eos_token_id=list(facts.end_ids) or None,
        pad_token_id=next(iter(facts.end_ids), 0),
        decoder_start_token_id=facts.start_id,
        forced_bos_token_id=facts.forced_first_id,
        forced_eos_token_id=facts.forced_last_id,
    )


def score(
    runner: TorchRunner, facts: Facts, settings: Settings, draw: int, inputs: Arrays
) -> Arrays:
    """For `prompt` and `tokens`: the logprobs of `wanted`, which are ids for the last positions.

    Also the best logprobs there, and for each of `tokens`, how it stands after any penalties.
    """
    model = runner.module
    prompt, tokens, wanted = (
        torch.tensor(inputs[n], device=model.device) for n in ("prompt", "tokens", "wanted")
    )
    before = torch.tensor([facts.start_id], device=model.device) if facts.has_encoder else prompt
    sequence = torch.cat([before, tokens])[None]
    with runner.running(draw):
        given = (
            {"input_ids": prompt[None], "decoder_input_ids": sequence[:, :-1]}
            if facts.has_encoder
            else {"input_ids": sequence[:, :-1]}
        )
        logits = model(**given, use_cache=False).logits[0, -len(wanted) :]
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    totals = logits.logsumexp(dim=1, keepdim=True)
    top = logits.topk(min(wanted.shape[1], logits.shape[1]), dim=1)
    results = {
        "wanted": logits.gather(1, wanted) - totals,
        "top": top.values - totals,
        "top_ids": top.indices,
        "scale": top.values.abs().max().maximum(logits.mean(dim=1).abs().max()),
    }
    # Beam search applies its penalties to logprobs, and the other searches to logits.
    steps = (logits - totals if settings.num_beams > 1 else logits)[len(wanted) - len(tokens) :]
    standings = [
        _standing(facts, settings, len(before), sequence[:, : len(before) + n + 1], scores)
        for n, scores in enumerate(steps if not settings.forced_token_ids else ())
    ]
    arrays = {name: tensor.cpu().numpy() for name, tensor in results.items()}
    table = np.array(standings, float).reshape(-1, 4)
    return arrays | dict(zip(("own", "least", "best", "best_id"), table.T, strict=True))


def _standing(
    facts: Facts, settings: Settings, start: int, sequence: Any, scores: Any
) -> list[float]:
    """The last token's score, the least that could be chosen, and the best with its id."""
    history, token, scores = sequence[:, :-1], int(sequence[0, -1]), scores[None].clone()
    for processor in _penalties(facts, settings, start):
        scores = processor(history, scores)
    kept = scores / (settings.temperature or 1)
    if settings.top_k or not settings.temperature:
        kept = transformers.TopKLogitsWarper(settings.top_k if settings.temperature else 1)(
            history, kept
        )
    if settings.temperature and settings.top_p + _TOP_P_SLACK < 1:
        kept = transformers.TopPLogitsWarper(settings.top_p + _TOP_P_SLACK)(history, kept)
    # An engine that leaves the end token out does not say which of them it was.
    own = scores[0, list(facts.end_ids) if token in facts.end_ids else [token]].max()
    least = scores[kept.isfinite()].min() if kept.isfinite().any() else torch.nan
    return [float(own), float(least), float(scores.max()), int(scores.argmax())]


def _penalties(facts: Facts, settings: Settings, start: int) -> list[Any]:
    processors = []
    if settings.repetition_penalty != 1:
        processors.append(
            transformers.RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty))
        )
    if settings.no_repeat_ngram_size:
        processors.append(transformers.NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram_size))
    if settings.min_new_tokens and facts.end_ids:
        processors.append(
            transformers.MinNewTokensLengthLogitsProcessor(
                start, settings.min_new_tokens, list(facts.end_ids)
            )
        )
    if facts.forced_first_id is not None:
        processors.append(transformers.ForcedBOSTokenLogitsProcessor(facts.forced_first_id))
    if facts.forced_last_id is not None:
        processors.append(
            transformers.ForcedEOSTokenLogitsProcessor(
                start + settings.max_new_tokens, facts.forced_last_id
            )
        )
    return processors
