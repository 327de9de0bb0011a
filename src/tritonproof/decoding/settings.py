"""The settings that a request may ask for, and the facts that are fixed for a model.

This is the contract between the loop and its clients, so it holds nothing that decides an answer.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

FACTS_FILE = "generation.json"
TOKENIZER_FILE = "tokenizer.json"
FILTERS_FILE = "mel-filters.npy"
# The key under which stored files hold `Facts.audio`.
_STORED_AUDIO = "hearing"
FORMAT_VERSION = 2
# The config's parameter that holds the settings for requests that give none.
DEFAULTS_PARAMETER = "generation_defaults"

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (int, 1, 1 << 20),
    "min_new_tokens": (int, 0, 1 << 20),
    "temperature": (float, 0, 100),
    "top_k": (int, 0, 1 << 30),
    "top_p": (float, 1e-6, 1),
    "seed": (int, 0, 1 << 63),
    "repetition_penalty": (float, 0.01, 100),
    "no_repeat_ngram_size": (int, 0, 64),
    "num_beams": (int, 1, 16),
    "length_penalty": (float, -10, 10),
    "logprobs": (int, 0, 20),
}
_MAX_STOPS = 32


class BadRequest(ValueError):
    """A request has a prompt or a setting that cannot be served."""

    pass


@dataclass(frozen=True)
class Settings:
    """How one prompt is to be decoded."""

    max_new_tokens: int = 32
    min_new_tokens: int = 0
    # 0 is greedy.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    # How many of the best tokens to report for each step, and whether for the prompt too.
    logprobs: int = 0
    prompt_logprobs: bool = False
    stream: bool = False
    # Decode exactly these, to score them.
    forced_token_ids: tuple[int, ...] = ()

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        """Return these settings with checked changes. Raises BadRequest."""
        settings = replace(self, **{k: _checked(k, value) for k, value in changes.items()})
        if settings.num_beams > 1 and (settings.temperature or settings.stop):
            raise BadRequest("beam search takes no temperature and no stop strings")
        return settings


def _checked(key: str, value: Any) -> Any:
    if key in _RANGES and not (key == "seed" and value is None):
        kind, low, high = _RANGES[key]
        if type(value) not in (kind, int) or not low <= value <= high or math.isnan(value):
            raise BadRequest(f"'{key}' must be {kind.__name__}, from {low} to {high}")
    elif key == "stop":
        value = [value] if isinstance(value, str) else value
        if not is_list_of(str, value) or not all(value) or len(value) > _MAX_STOPS:
            raise BadRequest(f"'stop' must be up to {_MAX_STOPS} texts that are not empty")
    elif key == "forced_token_ids":
        if not is_list_of(int, value):
            raise BadRequest(f"'{key}' must be a list of integers")
    elif key in ("early_stopping", "prompt_logprobs", "stream"):
        if not isinstance(value, bool) and (key, value) != ("early_stopping", "never"):
            raise BadRequest(f"'{key}' must be true or false")
    elif key != "seed":
        raise BadRequest(f"'{key:.40}' is no setting. Choose from: {', '.join(vars(Settings()))}")
    return tuple(value) if isinstance(value, list) else value


def is_list_of(kind: type, value: object) -> bool:
    """Return whether `value` is a list or tuple whose items have exactly that type."""
    return isinstance(value, list | tuple) and all(type(item) is kind for item in value)


@dataclass(frozen=True)
class AudioFormat:
    """How a model takes sound: its samples in a second, and the samples between two frames."""

    rate: int
    hop: int


@dataclass(frozen=True)
class Facts:
    """The limits and special tokens of a model, which a version stores in generation.json."""

    vocabulary: int
    # The most tokens that the decoder holds. For a causal model, that includes the prompt.
    context: int
    end_ids: Sequence[int]
    # For a model with an encoder, whose input is cut at `max_input` tokens.
    start_id: int | None = None
    max_input: int | None = None
    prefix: str = ""
    forced_first_id: int | None = None
    forced_last_id: int | None = None
    # For a causal model with LongRoPE: the length past which every position is encoded anew.
    rope_switch: int | None = None
    # For each of the first steps, the only tokens that it may choose from.
    opening_ids: Sequence[Sequence[int]] = ()
    # Tokens that are never chosen after those steps, and tokens that are not chosen next.
    banned_ids: Sequence[int] = ()
    banned_first_ids: Sequence[int] = ()
    # For a model whose prompt is a sound. Its `max_input` counts samples.
    audio: AudioFormat | None = None
    # The rest have the names and the meanings that they have in transformers' generation config.
    min_length: int = 0
    sequence_bias: Sequence[tuple[Sequence[int], float]] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    stop_strings: Sequence[str] = ()
    encoder_repetition_penalty: float = 1.0
    encoder_no_repeat_ngram_size: int = 0
    exponential_decay_length_penalty: tuple[int, float] | None = None
    remove_invalid_values: bool = False
    renormalize_logits: bool = False

    @property
    def has_encoder(self) -> bool:
        return self.start_id is not None

    def stored(self) -> dict[str, Any]:
        """Return these facts as generation.json and saved cases hold them."""
        values = asdict(self)
        values[_STORED_AUDIO] = values.pop("audio")
        return values

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Facts":
        """Return the facts for which `stored` gave these values."""
        values = dict(stored)
        audio = values.pop(_STORED_AUDIO, None)
        return cls(**values, audio=audio and AudioFormat(**audio))

    def write(self, folder: Path) -> None:
        """Write generation.json in a version's folder."""
        text = json.dumps({"format_version": FORMAT_VERSION, **self.stored()}, indent=2)
        (folder / FACTS_FILE).write_text(text + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Facts":
        """Read generation.json from a version's folder."""
        values = json.loads((folder / FACTS_FILE).read_bytes())
        if values.pop("format_version") > FORMAT_VERSION:
            raise ValueError(f"{FACTS_FILE} is of a later format")
        return cls.from_stored(values)
