"""Call a model's own `generate`, or take from it the logits processors that it builds."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from tritonproof.core.generation import DecodingRules

# A request states its whole way of sampling, so nothing of the model's own is left.
_NO_OTHER_SAMPLING = {
    "min_p": None,
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
}
_SAMPLING = ("temperature", "top_k", "top_p")
_BEAMS = ("length_penalty", "early_stopping")
_OTHERS = ("min_new_tokens", "no_repeat_ngram_size", "num_beams", "repetition_penalty")
# These change only how `generate` works or what it returns.
_PLAIN_CALL = {
    "cache_implementation": None,
    "prompt_lookup_num_tokens": None,
    "return_dict_in_generate": False,
    "num_return_sequences": 1,
    # The caller's stopping criteria hold them, since those have the tokenizer.
    "stop_strings": None,
}


def generate_options(rules: DecodingRules, start: int) -> dict[str, Any]:
    """Return the keywords of `generate` for a request whose answer starts at that position."""
    settings = rules.settings
    keys = [key for key in _OTHERS if key in rules.stated]
    if settings.num_beams > 1:
        keys += [key for key in _BEAMS if key in rules.stated]
    options = _PLAIN_CALL | {key: getattr(settings, key) for key in keys}
    if "repetition_penalty" in options:
        options["repetition_penalty"] = float(settings.repetition_penalty)
    options["do_sample"] = bool(settings.temperature)
    if settings.temperature:
        options |= _NO_OTHER_SAMPLING | {key: getattr(settings, key) for key in _SAMPLING}
        options["temperature"] = float(settings.temperature)
    # An answer of ours includes Whisper's opening tokens, which are the prompt to the library.
    options["max_new_tokens"] = max(settings.max_new_tokens - len(rules.facts.opening_ids), 1)
    if rules.facts.audio:
        options["force_unique_generate_call"] = True

    added = []
    if rules.unpenalised and settings.repetition_penalty != 1:
        options["repetition_penalty"] = 1.0
        penalty = float(settings.repetition_penalty)
        added.append(transformers.RepetitionPenaltyLogitsProcessor(penalty, rules.unpenalised))
    if rules.begun:
        added.append(_forcing(rules.begun, start))
    return options | {"logits_processor": transformers.LogitsProcessorList(added)}


@contextmanager
def overriding_limits() -> Iterator[None]:
    """Keep `generate` from warning, at every call, that a request overrides the config's limits."""
    logger = logging.getLogger("transformers.generation.utils")

    def is_news(record: logging.LogRecord) -> bool:
        return "seem to have been set" not in record.getMessage()

    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def _forcing(tokens: tuple[int, ...], start: int) -> Callable[[Any, Any], Any]:
    def apply(history: Any, scores: Any) -> Any:
        step = history.shape[1] - start
        return _only(torch.zeros_like(scores), [tokens[step]]) if step < len(tokens) else scores

    return apply


def _only(scores: Any, allowed: list[int]) -> Any:
    kept = torch.full_like(scores, -torch.inf)
    kept[:, allowed] = scores[:, allowed]
    return kept


@dataclass(frozen=True)
class LibraryRules:
    """What `generate` would do to each step's scores."""

    # The tokens from which it starts to decode. For Whisper they name the language and the job.
    opening: list[int]
    processors: Any
    languages: list[int]

    @classmethod
    def of(cls, model: Any, rules: DecodingRules, source: dict[str, Any]) -> "LibraryRules":
        """Start `generate` on the source, and stop it once it has built its processors."""
        languages = list(getattr(model.generation_config, "lang_to_id", {}).values())
        found = []

        def keep(_model: Any, input_ids: Any, logits_processor: Any, **_: Any) -> None:
            found.append(cls(input_ids[0].tolist(), logits_processor, languages))
            raise _Built

        options = generate_options(rules, 0) | {"do_sample": False, "num_beams": 1}
        for key in (*_SAMPLING, *_BEAMS):
            options.pop(key, None)
        with overriding_limits(), suppress(_Built):
            model.generate(**source, **options, use_cache=False, custom_generate=keep)
        return found[0]

    def apply(self, history: Any, scores: Any) -> Any:
        """Return one step's scores as `generate` would choose from them."""
        if history.shape[1] >= len(self.opening):
            return self.processors(history, scores)
        own = self.opening[history.shape[1]]
        # A language that was detected has rivals, which may tie with it.
        if own in self.languages and scores[0, own] == scores[0, self.languages].max():
            return _only(scores, self.languages)
        return _only(scores, [own])


class _Built(Exception):
    """Ends a call of `generate` that has done all that is wanted of it."""
