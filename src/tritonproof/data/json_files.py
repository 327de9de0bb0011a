"""Read JSON and JSON Lines. The content decides which it is, since people mix up the suffixes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tritonproof.data.openai_payloads import unwrapped
from tritonproof.data.records import ReadOptions, Record
from tritonproof.errors import InputError
from tritonproof.text_files import read_text

MAX_BYTES = 512 << 20

# Files joined with `cat` keep each part's byte-order mark.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


def read_data_text(path: Path, options: ReadOptions) -> str:
    """Return the text of a data file, within the size limit for data."""
    return read_text(path, MAX_BYTES, options.encoding)


def read_json(path: Path, options: ReadOptions | None = None) -> Iterator[Record]:
    """Yield a record for each object in a JSON or JSON Lines file."""
    return json_records(path, read_data_text(path, options or ReadOptions()))


def json_records(path: Path, text: str) -> Iterator[Record]:
    """Yield a record for each object in `text`, and for each item of a top-level list."""
    decoder = json.JSONDecoder(object_pairs_hook=without_duplicates)
    position = 0
    line = 1
    while (start := _next_value(text, position)) < len(text):
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _syntax_error(path, text, start, line, error) from error
        except RecursionError as error:
            raise InputError(f"{path}:{line}: nested too deeply to read. Flatten it.") from error
        except ValueError as error:
            raise InputError(f"{path}:{line}: {error}.") from error
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield Record.of(item, f"{path}: item {index + 1}")
        else:
            yield from unwrapped(Record.of(value, f"{path}:{line}"))
        line += text.count("\n", start, position)


def _next_value(text: str, position: int) -> int:
    gap = _BETWEEN_VALUES.match(text, position)
    return gap.end() if gap else position


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object of its pairs, or raise ValueError if a key is there twice."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        twice = next(name for name in fields if names.count(name) > 1)
        raise ValueError(f"an object has the key '{twice}' twice. Keep one")
    return fields


def _syntax_error(
    path: Path, text: str, start: int, first_line: int, error: json.JSONDecodeError
) -> InputError:
    # An unclosed line of JSON Lines is only noticed at the start of the next one.
    unclosed = error.colno == 1 and text.count("\n", start, error.pos) == 1
    place = f"{first_line}" if unclosed else f"{error.lineno}:{error.colno}"
    return InputError(
        f"{path}:{place}: not valid JSON: {error.msg}. "
        "The file must be JSON, or one JSON object on each line."
    )
