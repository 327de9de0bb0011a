"""Computes ROUGE in any script. On English text it equals the usual scorer with stemming."""

import unicodedata
from functools import cache
from itertools import groupby
from typing import Any

# These are written with no spaces between words, so each character counts as one.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def _kind(character: str) -> str:
    if unicodedata.category(character)[0] not in "LMN":
        return "gap"
    return "alone" if unicodedata.name(character, "").startswith(_UNSPACED) else "word"


class _AnyScript:
    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._english = DefaultTokenizer(use_stemmer=True)

    def tokenize(self, text: str) -> list[str]:
        words: list[str] = []
        for kind, run in groupby(unicodedata.normalize("NFC", text).lower(), _kind):
            word = "".join(run)
            if kind == "word":
                words += self._english.tokenize(word) if word.isascii() else [word]
            elif kind == "alone":
                words += word
        return words


@cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=_AnyScript())


def rouge(target: str, text: str) -> dict[str, float]:
    """Return the F-measures of ROUGE-1, ROUGE-2 and ROUGE-L, from 0 to 1."""
    return {name: float(each.fmeasure) for name, each in _scorer().score(target, text).items()}


def likeness(one: str, other: str) -> float:
    """Return ROUGE-L, but 1 for equal texts, to which it gives 0 if they hold no word."""
    return 1.0 if one == other else rouge(one, other)["rougeL"]
