"""A model's generation config: read by transformers, and put into the terms of our decode loop.

Each setting that changes an answer is either carried over or refused. None is passed over.
"""

import copy
from collections.abc import Mapping
from typing import Any

from tritonproof.errors import InputError
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.library_errors import loading
from tritonproof.spec import Spec

# A request may change these.
SETTINGS = (
    "repetition_penalty",
    "no_repeat_ngram_size",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "min_new_tokens",
    "max_new_tokens",
)
# `Facts` has these under the same names.
_AS_THEY_ARE = (
    "encoder_repetition_penalty",
    "encoder_no_repeat_ngram_size",
    "exponential_decay_length_penalty",
    "remove_invalid_values",
    "renormalize_logits",
)
_REWORDED = (
    *("min_length", "max_length", "stop_strings", "sequence_bias", "bad_words_ids"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
)
# Whether and how to sample is the request's to say.
_SAMPLING = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "num_return_sequences"),
)
# Settings with one of these in their names change the speed or the form of an answer, at most.
_HARMLESS_WORDS = (
    *("cache", "compile", "assistant", "output_", "return_dict", "lookbehind", "lookup"),
    *("max_matching", "speculation", "batching", "low_memory", "chunk", "mtp", "version"),
)
# Whisper's `generate` reads these too.
_WHISPERS = (
    *("return_timestamps", "no_speech_threshold", "logprob_threshold"),
    "compression_ratio_threshold",
)
# A setting with its neutral value does nothing.
_NEUTRAL = {"guidance_scale": 1, "num_beam_groups": 1}


def generation_config(checkpoint: Checkpoint, spec: Spec) -> Any:
    """Return the config that `generate` would use, with the spec's overrides and `ignore`."""
    from transformers import GenerationConfig

    with loading("the generation config", checkpoint.label):
        if given := getattr(checkpoint.module, "generation_config", None):
            config = copy.deepcopy(given)
        elif path := checkpoint.file("generation_config.json"):
            config = GenerationConfig.from_pretrained(path.parent)
        else:
            # Older models keep these settings in config.json.
            stored = checkpoint.json_file("config.json") or {}
            config = GenerationConfig.from_model_config(checkpoint.config.to_dict() | stored)
    for key, value in spec.config_overrides.items():
        if hasattr(config, key):
            setattr(config, key, value)
    for key in set(spec.ignore) & set(stated_in(config)):
        setattr(config, key, None)

    known = {*SETTINGS, *_AS_THEY_ARE, *_REWORDED, *_SAMPLING}
    for key in sorted({*vars(GenerationConfig()), *_WHISPERS} - known):
        value = getattr(config, key, None)
        is_harmless = key.startswith("_") or any(word in key for word in _HARMLESS_WORDS)
        if value and value != _NEUTRAL.get(key) and not is_harmless:
            raise InputError(
                f"The generation config of {checkpoint.label} sets '{key}', which tritonproof "
                f"cannot follow. To generate without it, give --ignore {key}."
            )
    return config


def stated_in(config: Any) -> dict[str, Any]:
    """Return the settings that a generation config gives a value."""
    return {key: value for key, value in vars(config).items() if value is not None}


def token_rules(own: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    """Return the fields of `Facts` that say which tokens may come, from a config's settings."""

    def ids(key: str) -> list[int]:
        given = own.get(key, [])
        listed = given if isinstance(given, list | tuple) else [given]
        return [token for token in listed if token < vocabulary]

    ends = ids("eos_token_id")
    biases = own.get("sequence_bias", [])
    biases = biases.items() if isinstance(biases, dict) else biases
    stops = own.get("stop_strings", [])
    return {key: own[key] for key in _AS_THEY_ARE if key in own} | {
        "end_ids": ends,
        "forced_first_id": own.get("forced_bos_token_id"),
        "forced_last_id": min(ids("forced_eos_token_id"), default=None),
        "banned_ids": ids("suppress_tokens"),
        "banned_first_ids": ids("begin_suppress_tokens"),
        "sequence_bias": list({tuple(tokens): bias for tokens, bias in biases}.items()),
        # transformers never bans an end token as a word by itself.
        "bad_words_ids": [
            word for word in own.get("bad_words_ids", []) if len(word) > 1 or word[0] not in ends
        ],
        "stop_strings": [stops] if isinstance(stops, str) else list(stops),
    }
