"""Probes of how an engine stops, samples and refuses, which look at more than one answer."""

import math
from dataclasses import replace

from tritonproof.decoding.settings import Settings
from tritonproof.reports.report import Json
from tritonproof.validation.generation.judge import TEXT, Finding, fault
from tritonproof.validation.generation.probes import Ask, Prober
from tritonproof.validation.generation.trial import Seen, Trial

_TOO_UNLIKELY = 1e-5


def stops(trial: Trial, prompt: str, settings: Settings) -> Json:
    """With a stop string from the middle of the reference's own text, so that it is met."""
    plain = _short(settings, 16)
    text = trial.judge.oracle.generate(prompt, plain)[0].text.replace("\ufffd", "")
    stop = (text[len(text) // 2 :][:3] or "\n",)
    for changes in (
        {"max_new_tokens": 1},
        {"stream": True},
        {"stop": stop, "stream": True},
        {"stop": stop},
    ):
        trial.send("stops", [Ask((prompt,), plain.changed(changes))])
    return trial.result("stops", "the token limit, a stop string, and streaming")


def sampling(trial: Trial, prober: Prober) -> Json:
    *distinct, again = (trial.send("sampling", [ask])[0] for ask in prober.sampling())
    # Another engine's batches may change its rounding, and so what a seed gives.
    if trial.generator.is_ours and str(distinct[0].served) != str(again.served):
        again.findings.append(fault(TEXT, "one seed gave two different samples"))
    if _chance_of_greedy(distinct) < _TOO_UNLIKELY:
        again.findings.append(fault(TEXT, "it chose the best token every time, at a temperature"))
    return trial.result("sampling", "samples vary, and stay inside top-k and top-p")


def bad_request(trial: Trial, prober: Prober, settings: Settings) -> Json:
    good = Ask((prober.prompt(6),), _short(settings, 2))
    bad = Ask(((0,) * (trial.judge.oracle.task.facts.context + 1),), good.settings)
    _, refused, _ = trial.send("bad-request", [good, bad, good])
    answered = fault(TEXT, "a prompt past the context was answered")
    refused.findings[:] = [answered if refused.served else Finding(TEXT)]
    return trial.result("bad-request", "an over-long prompt fails alone")


def _short(settings: Settings, tokens: int) -> Settings:
    limit = min(tokens, settings.max_new_tokens)
    return replace(settings, num_beams=1, stop=(), min_new_tokens=0, max_new_tokens=limit)


def _chance_of_greedy(samples: list[Seen]) -> float:
    """At most this, if every token was the best; otherwise 1."""
    chance = 1.0
    for seen in samples:
        made, settings = seen.served, seen.ask.settings
        for token, step in (
            zip(made.tokens or (), made.logprobs or (), strict=False) if made else ()
        ):
            best, second, *_ = [*sorted(step.values(), reverse=True), -math.inf]
            if step.get(token) != best:
                return 1.0
            share = 1 / (1 + math.exp((second - best) / settings.temperature))
            chance *= share if share < settings.top_p else 1
    return chance
