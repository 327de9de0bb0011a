"""Edits of a text: its length in each unit, and the words and marks in it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

from tritonproof.core.constants import shown_number
from tritonproof.tasks.edits.base import Edit, Editor, Measure, Request

# About 2,000 tokens, and what a tokenizer reads in a third of a second.
_USUAL_CHARACTERS = 8192
_MOST_CHARACTERS = 1 << 18
_CHARACTERS_IN_A_WORD = 6
_MOST_TOKENS = 8192
_LONGEST_WORD = 1024


@dataclass(frozen=True)
class Tokens:
    """How a model's tokenizer reads a text."""

    # Gives the length of a request whose text is replaced by this one.
    count: Callable[[Request, str], int]
    # Gives the text of an id, or None if no text stands for it.
    spell: Callable[[int], str | None]


@dataclass(frozen=True)
class TextEditor(Editor):
    """Edits one text of a request's first row."""

    read: Callable[[Request], str]
    write: Callable[[Request, str], Request | None]
    # What a text is made longer with.
    words: Sequence[str]
    # Such as " in 'query'", for a request that has several texts.
    place: str = ""
    tokens: Tokens | None = None
    # A key, such as a language's name, is only replaced whole.
    is_key: bool = False
    optional: bool = False

    def measures(self) -> Sequence[Measure]:
        if self.is_key:
            return ()
        usual_words, most_words = (
            each // _CHARACTERS_IN_A_WORD for each in (_USUAL_CHARACTERS, _MOST_CHARACTERS)
        )
        found = [
            self._measure("characters", self._characters, _USUAL_CHARACTERS, _MOST_CHARACTERS, 0),
            self._measure("words", partial(self._words, " "), usual_words, most_words, 1),
            self._measure("bytes", self._bytes, _USUAL_CHARACTERS, _MOST_CHARACTERS, 2),
            self._measure("lines", partial(self._words, "\n"), usual_words, usual_words, 2),
            self._measure("sentences", partial(self._words, ". "), usual_words, usual_words, 2),
            self._measure("characters in a word", self._word, _LONGEST_WORD, _LONGEST_WORD, 1),
        ]
        if self.tokens:
            unit = f"tokens{self.place}"
            found.append(Measure(unit, self._with_tokens, 1, usual_words, _MOST_TOKENS))
        return found

    def for_text(self, text: str) -> Iterator[Edit]:
        phrase = f"the text {text!r}{self.place}"
        if self.is_key:
            yield self._edit(phrase, lambda _: text, 0)
            return
        yield self._edit(phrase, lambda own: _inserted(own, f" {text} "), 0)
        yield self._edit(phrase, lambda _: text, 1)
        yield self._edit(phrase, lambda own: f"{text.rstrip()} {own}", 1)
        yield self._edit(phrase, lambda own: f"{own} {text.lstrip()}", 1)
        yield self._edit(phrase, lambda own: _inserted(own, text), 2)
        if text.swapcase() != text:
            other = text.swapcase()
            yield self._edit(f"the text {other!r}{self.place}", lambda own: f"{own} {other}", 2)

    def for_value(self, value: float) -> Iterator[Edit]:
        is_id = self.tokens and isinstance(value, int) and value >= 0
        spelt = self.tokens.spell(int(value)) if self.tokens and is_id else None
        if spelt:
            phrase = f"token id {value} ({spelt!r}){self.place}"
            yield self._edit(phrase, lambda own: _inserted(own, spelt), 1)
        written = shown_number(value).replace(",", "")
        change = (lambda _: written) if self.is_key else partial(_inserted, new=f" {written} ")
        yield self._edit(f"the text {written!r}{self.place}", change, 2)

    def absences(self) -> Iterator[Edit]:
        # The `preprocessing` check sends these to a model that has a tokenizer.
        if self.tokens is None:
            yield self._edit(f"an empty text{self.place}", lambda _: "", 0, "empty")
        if self.is_key:
            phrase = f"a category that the data lacks{self.place}"
            yield self._edit(phrase, lambda own: f"{own}_new", 0, "unseen-values")

    def _edit(
        self, phrase: str, change: Callable[[str], str], rank: int, kind: str | None = None
    ) -> Edit:
        def apply(request: Request) -> Request | None:
            return self.write(request, change(self.read(request)))

        # The data never shows that an empty text must be taken.
        return Edit(phrase, apply, rank, self.optional or self.is_key or bool(kind), kind=kind)

    def _measure(
        self, unit: str, resize: Callable[[str, int], str], usual: int, most: int, rank: int
    ) -> Measure:
        def apply(size: int, request: Request) -> Request | None:
            return self.write(request, resize(self.read(request), size))

        return Measure(unit + self.place, apply, 1, usual, most, rank, self.optional)

    def _characters(self, text: str, count: int) -> str:
        filler = " ".join(self.words) + " "
        cut = (f"{text} " + filler * (count // len(filler) + 1))[:count]
        # A script may count after it has stripped the text.
        return cut[:-1] + "s" if cut[-1].isspace() else cut

    def _words(self, separator: str, text: str, count: int) -> str:
        own = text.replace(".", "").split()[:count]
        return separator.join([*own, *islice(cycle(self.words), count - len(own))])

    def _bytes(self, text: str, count: int) -> str:
        """A cut that counts bytes may fall inside a character."""
        wide = self._characters(text, count).replace("e", "é").replace("a", "ä")
        cut = wide.encode()[:count].decode(errors="ignore")
        return cut + "s" * (count - len(cut.encode()))

    def _word(self, text: str, count: int) -> str:
        letters = "".join(filter(str.isalpha, "".join(self.words[:_LONGEST_WORD]))) or "a"
        return _inserted(text, f" {(letters * (count // len(letters) + 1))[:count]} ")

    def _with_tokens(self, count: int, request: Request) -> Request | None:
        tokens = self.tokens
        assert tokens
        text = self.read(request)

        def size(characters: int) -> int:
            return tokens.count(request, self._characters(text, characters))

        enough = bisect_left(range(2 * _CHARACTERS_IN_A_WORD * count), count, lo=1, key=size)
        return self.write(request, self._characters(text, enough))


def _inserted(text: str, new: str) -> str:
    """Put it after the first word, where no cut removes it."""
    first, _, rest = text.partition(" ")
    return f"{first}{new}{rest}" if new.endswith(" ") else f"{first}{new} {rest}".rstrip()


def spelling(tokenizer: Any, token: int) -> str | None:
    """Return what adds that token to the end of a word, or None if it is special or unknown."""
    if token >= len(tokenizer) or token in tokenizer.all_special_ids:
        return None
    text = tokenizer.decode([token]).strip()
    return (text[2:] if text.startswith("##") else f" {text}") if text.isprintable() else None
