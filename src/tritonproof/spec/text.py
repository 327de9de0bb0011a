"""Read a user's text file, however an editor saved it."""

import gzip
import zlib
from pathlib import Path

import chardet

from tritonproof.errors import InputError
from tritonproof.progress import log

# A short file holds too little to tell one legacy code page from another, so only one is offered.
_LEGACY = "cp1252"
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _LEGACY)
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
    if not encoding and chosen == _LEGACY:
        log.warning(
            "%s is not UTF-8, so it was read as Windows-1252, which may be wrong. %s", path, _ADVICE
        )
    # A few zero bytes may be part of the text. Many mean that the encoding is wrong.
    if text.count("\0") > max(len(text) // 20, min(len(text) // 4, 2)):
        raise InputError(
            f"{path} is full of zero bytes. Save it as UTF-8 text, or give --data-encoding "
            "utf-16-le."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            raw = source.read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}. Check the path and the file.") from error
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
