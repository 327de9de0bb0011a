"""Tell credentials from other constants. A probe is sent to servers, and shown in reports."""

import re

from tritonproof.redaction import redact

_SECRET_NAME = re.compile(r"pass(?!age)|pwd|secret|credential|auth(?!or)|api_?key|bearer", re.I)
# These hold a credential when they are set, and a word of the input when they are compared.
_SECRET_SETTING = re.compile(r"(token|key|user|login|username)$", re.I)
_RANDOM_WORD = re.compile(r"(?=[\w+/=-]*\d)(?=[\w+/=-]*[A-Za-z])[\w+/=-]{12,}|\w{28,}", re.ASCII)
_WORDS = re.compile(r"[^\W\d_]+([ '-][^\W\d_]+)*")
_LONGEST_TEXT = 200


def is_secret_name(name: str) -> bool:
    """Say whether anything that is compared with this name is a credential."""
    return bool(_SECRET_NAME.search(name))


def is_secret_setting(name: str) -> bool:
    """Say whether what is assigned to this name is a credential."""
    return is_secret_name(name) or bool(_SECRET_SETTING.search(name))


def may_be_sent(text: str) -> bool:
    """Say whether a string is short, and has not the shape of a credential."""
    is_short = 0 < len(text) <= _LONGEST_TEXT
    is_unicode = text.encode(errors="ignore").decode() == text
    return is_short and is_unicode and redact(text) == text and not _RANDOM_WORD.search(text)


def is_plain_words(text: str) -> bool:
    """Say whether a string is words alone, and no name, path or address."""
    return may_be_sent(text) and bool(_WORDS.fullmatch(text))
