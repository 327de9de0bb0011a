"""The kinds of raw text on which tokenizer scripts go wrong, and how to make and tell each."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

_LONGEST_KEY = 128
_EMOJI = "\u2600-\u27bf\U0001f000-\U0001faff\u200d\ufe0f"
_ACCENTS = "\u00a1-\u036f\u1e00-\u1eff"
_SPACES = "\t\u00a0\u2000-\u200a\u3000"
_PATTERNS = {
    "accents": re.compile(f"[{_ACCENTS}]"),
    "emoji": re.compile(f"[{_EMOJI}]"),
    "other-scripts": re.compile(f"[^\\x00-\\x7f{_ACCENTS}{_EMOJI}{_SPACES}]"),
    "newlines": re.compile("[\r\n]"),
    "white-space": re.compile(f"[{_SPACES}]|(?<= ) |\\A | \\Z"),
}
# From a plain text to an odd one. Each has the words that a report uses for it.
ODDITIES: Mapping[str, Callable[[str], str]] = {
    "upper case": str.upper,
    "mixed case": str.title,
    "accents": lambda text: f"Ångström café naïve Straße cafe\u0301 ﬁn {text}",
    "other scripts": lambda text: f"東京 Москва Αθήνα مرحبا नमस्ते 한국어 {text}",
    "emoji": lambda text: f"{text} 🚂 👍🏽 ❤️",
    "spaces around it": lambda text: f" {text} ",
    "tabs and double spaces": lambda text: text.replace(" ", "\t", 2).replace(" ", " \u00a0 ", 2),
    "newlines": lambda text: text.replace(" ", "\n", 1).replace(" ", "\r\n", 1) + "\n",
    "quotes and markup": lambda text: f'"it\'s" <b>&amp;</b> \\n 1,234.5% a-b, c; d! {text}?',
}


def kinds_of(texts: Iterable[str]) -> frozenset[str]:
    """Return the kinds among the texts, as `limits.exclude` names them."""
    kinds = set()
    for text in texts:
        kinds |= {kind for kind, pattern in _PATTERNS.items() if pattern.search(text)}
        if text != text.lower():
            kinds.add("upper-case")
        if not text.strip():
            kinds.add("empty")
    return frozenset(kinds)


def without(text: str, kinds: Collection[str]) -> str:
    """Return the text with nothing of those kinds left in it."""
    if "upper-case" in kinds:
        text = text.lower()
    for kind, pattern in _PATTERNS.items():
        if kind in kinds:
            text = pattern.sub(" " if kind == "newlines" else "", text)
    if "white-space" in kinds:
        text = " ".join(filter(None, text.split(" ")))
    return text if text.strip() or "empty" not in kinds else "a"


def is_key(values: Sequence[str]) -> bool:
    """Say whether a column holds keys. A language comes again and again, and has no space in it."""
    is_word = all(len(text) <= _LONGEST_KEY and len(text.split()) <= 1 for text in values)
    return is_word and len(set(values)) <= max(len(values) // 2, 1)
