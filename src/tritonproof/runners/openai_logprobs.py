"""Reads the logprobs of an OpenAI completion, in which tokens may be named only by their text."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tritonproof.core.generation import GenerationDefaults, Steps, comparable, step_of

_ID_PREFIX = "token_id:"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write these bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | dict(
    enumerate((byte for byte in range(256) if byte not in _PRINTABLE), 256)
)


class ListedToken(NamedTuple):
    """One token in a list of logprobs. Its id is None where its text does not tell it."""

    id: int | None
    logprob: float | None
    # None where the engine named the token by its id.
    text: str | None


# The tokens listed at one position. The first is the one that the engine says stands there.
Position = list[ListedToken]


def steps_of(positions: Sequence[Position]) -> Steps:
    """Return the logprobs of the tokens whose ids are known."""
    return [
        step_of((t.id, t.logprob) for t in position if t.id is not None and t.logprob is not None)
        for position in positions
    ]


def own_ids(positions: Sequence[Position]) -> list[int] | None:
    """Return the id of the first token at each position, if all of them are known."""
    ids = [own.id for own, *_ in positions if own.id is not None]
    return ids if ids and len(ids) == len(positions) else None


@dataclass(frozen=True)
class LogprobReader:
    """Tells which token of the model's vocabulary each entry of a completion's logprobs means."""

    defaults: GenerationDefaults

    def positions(self, logprobs: dict[str, Any]) -> list[Position]:
        """Read a choice's `logprobs`, in the layout of completions or in that of chats."""
        if "content" in logprobs:
            rows = [
                [(e.get("id", e["token"]), e["logprob"]) for e in (item, *item["top_logprobs"])]
                for item in logprobs["content"] or []
            ]
        else:
            tokens = logprobs.get("tokens") or []
            tops = logprobs.get("top_logprobs") or [None] * len(tokens)
            columns = zip(tokens, logprobs.get("token_logprobs") or [], tops, strict=True)
            rows = [[(token, value), *(top or {}).items()] for token, value, top in columns]
        positions = []
        mid_character = False
        for row in rows:
            positions.append([self._listed(name, value, mid_character) for name, value in row])
            mid_character = any(isinstance(name, str) and not comparable(name) for name, _ in row)
        return positions

    def chosen(self, positions: Sequence[Position], text: str) -> list[int] | None:
        """Return the tokens that were generated, or None if that is not certain.

        Triton's OpenAI frontend puts the best token first, whichever was chosen. So tokens that
        are named by their text count only if they are the one way in which the lists spell `text`.
        """
        if all(own.text is None for own, *_ in positions):
            return own_ids(positions)
        text = comparable(text)
        # For each length of the text that can be spelt so far, the one path that does, or None.
        paths: dict[int, list[int] | None] = {0: []}
        for position in positions:
            longer: dict[int, list[int] | None] = {}
            for start, path in paths.items():
                for token, spelt in set(self._readings(position)):
                    if text.startswith(spelt, start):
                        end = start + len(spelt)
                        if end in longer or path is None or token is None:
                            longer[end] = None
                        else:
                            longer[end] = [*path, token]
            paths = longer
        return paths.get(len(text))

    def _readings(self, position: Position) -> Iterator[tuple[int | None, str]]:
        """Yield each token that may stand at a position, with what it would add to the text."""
        for token in position:
            plain = "" if token.id is None else self.defaults.tokenizer.decode([token.id])
            if token.id is None or "\ufffd" in plain:
                # It may be a part of a character, whose share of the text cannot be told.
                yield from ((None, comparable(text)) for text in ("", plain, token.text or ""))
            else:
                is_hidden = not plain or token.id in self.defaults.facts.end_ids
                yield token.id, "" if is_hidden else comparable(token.text or "")

    def _listed(self, name: str | int, logprob: float | None, mid_character: bool) -> ListedToken:
        if isinstance(name, int) or name.startswith(_ID_PREFIX):
            return ListedToken(int(str(name).removeprefix(_ID_PREFIX)), logprob, None)
        ids = self._spellings.get(name, set())
        # vLLM names the token that completes a character by that whole character.
        is_sure = len(ids) == 1 and (name.isascii() or not mid_character)
        return ListedToken(min(ids) if is_sure and comparable(name) else None, logprob, name)

    @cached_property
    def _spellings(self) -> dict[str, set[int]]:
        """For each text, every token that some engine would name by it."""
        tokenizer = self.defaults.tokenizer
        spellings = defaultdict(set)
        for piece, number in tokenizer.get_vocab().items():
            text = tokenizer.decode([number], False)
            spellings[text].add(number)
            if piece.startswith("\u2581"):
                spellings[piece.replace("\u2581", " ")].add(number)
            if "\ufffd" in text:
                # SGLang writes the bytes of a part of a character as Latin-1.
                byte = _BYTE_TOKEN.fullmatch(piece)
                latin = chr(int(byte[1], 16)) if byte else piece.translate(_BYTE_OF)
                spellings[latin].add(number)
        return spellings
