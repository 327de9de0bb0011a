"""Read a user's text file however an editor saved it."""

import codecs
import gzip
import zlib
from pathlib import Path

from tritonproof.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, max_bytes: int) -> str:
    """The text of a plain or gzipped file, with Unix line ends."""
    raw = _read_bytes(path, max_bytes)
    encoding = _encoding_of(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}:{line}: byte 0x{raw[error.start]:02x} is not valid "
            f"{encoding.removesuffix('-sig').upper()}. Save the file as UTF-8."
        ) from error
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
    return "utf-8-sig"
