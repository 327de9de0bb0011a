"""Hide credentials in text that is on its way to a terminal, a log or a report.

A credential that was typed in the wrong place is never parsed as one, so it is known by its shape.
"""

import re
from typing import Any

HIDDEN = "***"

# Group 1 of each pattern is kept, and the rest of the match is hidden.
_CREDENTIALS = (
    # A login after a scheme. A URL that has been through `Path` keeps only one of its slashes.
    # A password may hold a slash, but `host:8001/model@2` is a port and a path.
    re.compile(r"(\w:/+)(?:[^\s/:]*:(?!\d+/)\S{0,4096}|[^\s/]{1,4096})(?=@(?!sha256:))"),
    # A login with no scheme, or with a mistyped one.
    re.compile(r"""(^|[^\w.%+-])[\w.%+-]+:(?!/|\d+/)[^\s"]{1,4096}(?=@(?!sha256:)[\w\[])"""),
    re.compile(r"([?&][\w-]{0,32}(?:token|key|secret|password|signature)=)[^\s&'\"]+", re.I),
    # Plain words follow these two in prose, and a token is long or holds more than letters.
    re.compile(r"(\b(?:Bearer|Basic) +)(?=[a-z]*[\d_=+/]|\w{16})[\w.~+/=-]{6,}", re.I),
)


def redact(text: str) -> str:
    """Return the text with every login and token replaced by stars."""
    for pattern in _CREDENTIALS:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return text


def redact_values(value: Any) -> Any:
    """Return a copy of JSON-like data in which every string is redacted."""
    if isinstance(value, dict):
        return {key: redact_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(item) for item in value]
    return redact(value) if isinstance(value, str) else value
