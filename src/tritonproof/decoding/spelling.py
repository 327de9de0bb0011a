"""Turn generated tokens into text, and find where that text must stop."""

from collections.abc import Sequence
from typing import Any

from .settings import Facts

_BROKEN = "\ufffd"


class Speller:
    """Spells what follows a prompt."""

    def __init__(self, tokenizer: Any, facts: Facts) -> None:
        self._tokenizer = tokenizer
        self._facts = facts

    def text_of(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """Return the text of `tokens`. Decoded without the prompt, it would lose a first space."""
        decode = self._tokenizer.decode
        # The few tokens before it must start with a whole character.
        tails = (list(prompt[-size:]) for size in range(8, 13))
        whole_tails = (tail for tail in tails if not decode(tail).startswith(_BROKEN))
        before = [] if self._facts.has_encoder else next(whole_tails, list(prompt))
        own = [token for token in tokens if token not in self._facts.end_ids]
        whole = self._decoded([*before, *own])
        return whole[_shared_length(self._decoded(before), whole) :]

    def completes_stop_string(self, prompt: Sequence[int], tokens: Sequence[int]) -> bool:
        """Say whether the last token ends one of the model's stop strings, even from the prompt."""
        stops = self._facts.stop_strings
        if not stops:
            return False
        history = [*(() if self._facts.has_encoder else prompt), *tokens]
        # A token holds at least one byte, and the one before them says whether a space leads.
        tail = history[-max(len(stop.encode()) for stop in stops) - 1 :]
        before, whole = (self._tokenizer.decode(ids, False) for ids in (tail[:-1], tail))
        known = _shared_length(before, whole)
        return any(stop in whole[max(known - len(stop) + 1, 0) :] for stop in stops)

    def _decoded(self, ids: list[int]) -> str:
        """For half a character at the end, some decoders spoil all the bytes before it too."""
        text = self._tokenizer.decode(ids)
        if not text.endswith(_BROKEN):
            return text
        for cut in (1, 2, 3):
            shorter = self._tokenizer.decode(ids[:-cut])
            if not shorter.endswith(_BROKEN):
                return text if text.startswith(shorter) else shorter + _BROKEN
        return text


def before_stop(text: str, stops: Sequence[str]) -> str | None:
    """Return the text before the first stop string, or None if there is none in it."""
    places = [text.find(stop) for stop in stops if stop in text]
    return text[: min(places)] if places else None


def _shared_length(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))
