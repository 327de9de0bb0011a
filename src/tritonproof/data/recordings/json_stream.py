"""Walk through a JSON file one value at a time, so that only that value is in memory.

Python's own decoder reads each value. Like perf_analyzer's, and unlike the streaming parsers, it
takes NaN and Infinity, and it bounds the nesting.
"""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from tritonproof.data.json_files import without_duplicates
from tritonproof.errors import InputError

MAX_VALUE_CHARACTERS = 256 << 20
_CHUNK = 1 << 16
# A number or a word that the end of a chunk has cut starts at most this far before that end.
_LONGEST_TOKEN = 32
# Files joined with `cat` keep each part's byte-order mark, and old editors end with Ctrl-Z.
_BLANK = re.compile(r"[\s\ufeff\x1a]*")


class JsonStream:
    """A position in a file of JSON values. `line` is the line that it is on."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.path = path
        self.line = 1
        self._file = file
        self._decoder = json.JSONDecoder(object_pairs_hook=without_duplicates)
        self._text = ""
        self._position = 0

    def peek(self) -> str:
        """Move to the next character that is not blank, and return it, or "" at the end."""
        while True:
            blank = _BLANK.match(self._text, self._position)
            self._move_to(blank.end() if blank else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def value(self) -> Any:
        """Read the next value whole."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_cut = self._is_near_end(error.pos) or error.msg.startswith("Unterminated")
                if is_cut and self._read_more():
                    continue
                raise self._syntax_error(error) from error
            except RecursionError as error:
                raise self._mistake("nested too deeply to read. Flatten it") from error
            except ValueError as error:
                raise self._mistake(str(error)) from error
            if not (self._is_near_end(end) and self._read_more()):
                self._move_to(end)
                return value

    def items(self) -> Iterator[int]:
        """Enter a list, and yield each item's index. The caller must then read that item."""
        self._take("[")
        if self.peek() == "]":
            self._take("]")
            return
        for index in count():
            self.peek()
            yield index
            if self._take(",]") == "]":
                return

    def keys(self) -> Iterator[str]:
        """Enter an object, and yield each key. The caller must then read that key's value."""
        self._take("{")
        if self.peek() == "}":
            self._take("}")
            return
        while True:
            if self.peek() != '"':
                raise self._mistake("not valid JSON: expected a key in double quotes. Mend it")
            key = self.value()
            self._take(":")
            yield key
            if self._take(",}") == "}":
                return

    def _take(self, allowed: str) -> str:
        found = self.peek()
        if not found or found not in allowed:
            wanted = " or ".join(map(repr, allowed))
            got = repr(found) if found else "the end of the file"
            raise self._mistake(f"not valid JSON: expected {wanted}, and found {got}. Mend it")
        self._position += 1
        return found

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _is_near_end(self, position: int) -> bool:
        return len(self._text) - position < _LONGEST_TOKEN

    def _read_more(self) -> bool:
        """Double the text that lies ahead, and say whether there was any more."""
        held = len(self._text) - self._position
        if held > MAX_VALUE_CHARACTERS:
            raise self._mistake(
                f"one record holds over {MAX_VALUE_CHARACTERS >> 20} MiB, the limit. Remove it"
            )
        more = self._file.read(max(min(held, MAX_VALUE_CHARACTERS - held), _CHUNK))
        if more:
            self._text = self._text[self._position :] + more
            self._position = 0
        return bool(more)

    def _syntax_error(self, error: json.JSONDecodeError) -> InputError:
        lines = self._text.count("\n", self._position, error.pos)
        # An unclosed line of JSON Lines is only noticed at the start of the next one.
        line = self.line + (0 if lines == 1 and error.colno == 1 else lines)
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        return InputError(f"{self.path}:{line}: not valid JSON: {reason}. Mend it.")

    def _mistake(self, message: str) -> InputError:
        return InputError(f"{self.path}:{self.line}: {message}.")
