"""Read a user's text file however an editor saved it."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from tritonproof.errors import InputError
from tritonproof.progress import log

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


# Western text has its accents one or two at a time, and few of the signs from 0x80 to 0x9f.
_NOT_WESTERN = re.compile(
    rb"[\x00\x81-\x83\x86-\x90\x98\x9a\x9b\x9d-\x9f]|[\xc0-\xff]{4}|[\xc2-\xf4][\x80-\xbf]{2}"
    rb"|[\xc2\xc3][\xa0-\xbf]|[a-z][\xa1-\xb3\xb5\xb6\xb8-\xbf][a-z]"
)


def read_text(path: Path, max_bytes: int, encoding: str | None = None) -> str:
    """The text of a plain or gzipped file, with Unix line ends."""
    raw = _read_bytes(path, max_bytes)
    chosen = encoding or _encoding_of(raw)
    try:
        text = raw.decode(chosen).removeprefix("\ufeff")
    except LookupError as error:
        raise InputError(f"'{chosen}' is not an encoding. Give one such as cp1250.") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        if (
            chosen != "utf-8"
            or encoding
            or raw.startswith(codecs.BOM_UTF8)
            or _NOT_WESTERN.search(raw)
        ):
            raise InputError(
                f"{path}:{line}: byte 0x{raw[error.start]:02x} is not valid {chosen.upper()}. "
                "Save the file as UTF-8, or name a data file's encoding with --data-encoding."
            ) from error
        text = raw.decode("cp1252")
        log.warning("%s:%d is not UTF-8, so the file was read as Windows-1252", path, line)
    if text.count("\0") > max(len(text) // 20, 2):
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


def _encoding_of(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    # These formats start with an ASCII character, so a zero beside it means UTF-16.
    if len(raw) >= 2 and (raw[0] == 0) != (raw[1] == 0):
        return "utf-16-be" if raw[0] == 0 else "utf-16-le"
    return "utf-8"
