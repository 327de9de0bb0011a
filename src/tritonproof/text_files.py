"""Read a user's text file, however an editor saved it."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet

from tritonproof.errors import InputError
from tritonproof.progress import log

# A short file holds too little to tell one legacy code page from another, so only one is offered.
_LEGACY = "cp1252"
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _LEGACY)
# A stream's encoding is told from this many of its first bytes.
_SAMPLED_BYTES = 1 << 20
_ADVICE = "Save the file as UTF-8, or name a data file's encoding with --data-encoding."


def read_text(path: Path, max_bytes: int, encoding: str | None = None) -> str:
    """Return the text of a plain or gzipped file, with Unix line ends.

    The encoding is detected unless it is given. A file that is not Unicode gets a warning.
    """
    raw = _read_bytes(path, max_bytes)
    chosen = encoding or _detect_encoding(raw)
    try:
        text = raw.decode(chosen).removeprefix("\ufeff")
    except LookupError as error:
        raise InputError(f"'{chosen}' is not an encoding. Give one such as cp1250.") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}:{line}: byte 0x{raw[error.start]:02x} is not valid {chosen.upper()}. {_ADVICE}"
        ) from error
    if not encoding:
        _warn_if_legacy(path, chosen)
    # A few zero bytes may be part of the text. Many mean that the encoding is wrong.
    if text.count("\0") > max(len(text) // 20, min(len(text) // 4, 2)):
        raise InputError(
            f"{path} is full of zero bytes. Save it as UTF-8 text, or give --data-encoding "
            "utf-16-le."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


@contextmanager
def open_text(path: Path, encoding: str | None = None, warn: bool = True) -> Iterator[TextIO]:
    """Open a file as `read_text` would read it, for one that is too large to hold."""
    with _opened(path) as source:
        found = encoding or _detect_encoding(source.read(_SAMPLED_BYTES))
        if warn and not encoding:
            _warn_if_legacy(path, found)
        source.seek(0)
        # A start that is plain ASCII says nothing against UTF-8 further on.
        chosen = "utf-8-sig" if found in ("ascii", "utf-8") else found
        try:
            yield io.TextIOWrapper(source, chosen)
        except LookupError as error:
            if type(error) is not LookupError:
                raise
            raise InputError(f"'{chosen}' is not an encoding. Give one such as cp1250.") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not valid {found.upper()}. {_ADVICE}") from error


def _warn_if_legacy(path: Path, encoding: str) -> None:
    if encoding == _LEGACY:
        log.warning(
            "%s is not UTF-8, so it was read as Windows-1252, which may be wrong. %s", path, _ADVICE
        )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}. Check the path and the file.") from error


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    with _opened(path) as source:
        raw = source.read(max_bytes + 1)
    if len(raw) > max_bytes:
        raise InputError(
            f"{path} holds more than {max_bytes >> 20} MiB, which is the limit. Use a smaller file."
        )
    return raw


def _detect_encoding(raw: bytes) -> str:
    found = chardet.detect(
        raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    # chardet names no encoding for text with many control characters.
    return found["encoding"] or "utf-8"
