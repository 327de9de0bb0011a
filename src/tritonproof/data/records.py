"""The record that every reader yields for a row of a user's data, and the plainest example."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tritonproof.core.names import plain_name
from tritonproof.errors import InputError

# Among a task's columns, this says that it reads whichever columns the data has.
ANY_COLUMN = "*"

_ITEM = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d[-+\d.e]*)"""
# NumPy prints no commas, and Python would glue such texts together.
_NUMPY_LIST = re.compile(rf"\[\s*{_ITEM}(?:\s+{_ITEM})+\s*\]")


@dataclass(frozen=True)
class ReadOptions:
    """What a reader needs to know besides the path."""

    # Plain column names. They tell a table's header from a title above it.
    columns: frozenset[str] = frozenset()
    encoding: str | None = None
    # The folder that the paths of pictures and sounds start from, if the user has named it.
    root: Path | None = None


@dataclass(frozen=True)
class PlainExample:
    """The base of the examples that are independent of one another, and by default unlabelled."""

    id: str

    @property
    def labelled(self) -> bool:
        return False

    @property
    def cluster(self) -> str:
        return self.id

    @property
    def summary(self) -> str:
        return self.id


@dataclass(frozen=True)
class Record:
    """One row of data. `where` is its place in the source, for error messages."""

    fields: Mapping[str, Any]
    where: str
    # True for a table's row, where every value is text and an empty cell is no field.
    untyped: bool = False
    # A data set's own names for the numbers in a column.
    class_names: Mapping[str, list[str]] = field(default_factory=dict)
    # All of a table's columns in order, with those that are empty in this row.
    header: Sequence[str] = ()

    @classmethod
    def of(cls, value: object, where: str) -> "Record":
        """Make a record of a mapping, whose keys are read without regard to case or spacing."""
        if not isinstance(value, Mapping):
            raise InputError(
                f"{where}: expected an object with named fields, got {value!r:.40}. "
                'Write each example as {"field": ...}.'
            )
        fields = {plain_name(name): item for name, item in value.items()}
        if len(fields) < len(value):
            raise InputError(f"{where}: two fields differ only in case or spacing. Keep one.")
        return cls(fields, where)

    def mistake(self, message: str) -> InputError:
        """Return an error whose message starts with this record's place."""
        return InputError(f"{self.where}: {message}")

    def find(self, name: str, *aliases: str) -> str | None:
        """Return the key that stands for `name`, or None. Two aliases at once are an error."""
        present = [name] if name in self.fields else [a for a in aliases if a in self.fields]
        if len(present) > 1:
            raise self.mistake(
                f"both '{present[0]}' and '{present[1]}' could be the {name}. "
                f"Choose with --column {name}={present[0]}."
            )
        return next(iter(present), None)

    def value(self, name: str, *aliases: str) -> Any:
        """Return a field's value, or None if it is absent.

        A table's cell that spells a list or an object, as JSON or pandas writes it, is parsed.
        """
        value = self.fields.get(self.find(name, *aliases) or name)
        if self.untyped and isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            if _NUMPY_LIST.fullmatch(value.strip()):
                value = f"[{','.join(re.findall(_ITEM, value))}]"
            elif re.search(r"['\"]: array\(", value):
                raise self.mistake(
                    f"'{name}' holds the printout of an array. Save it as JSON Lines."
                )
            for parse in (json.loads, ast.literal_eval):
                with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    return parse(value.strip())
        return value

    def text(self, name: str, *aliases: str) -> str:
        """Return a field that must be present, and must hold text that is not empty."""
        key = self.find(name, *aliases)
        if key is None:
            found = ", ".join(self.fields) or "none"
            raise self.mistake(
                f"the field '{name}' is missing (found: {found:.200}). "
                f"Add it, or name its column with --column {name}=NAME."
            )
        value = self.fields[key]
        if not isinstance(value, str) or not value.strip():
            raise self.mistake(f"'{key}' must be text that is not empty, got {value!r:.40}.")
        if re.search("[\ud800-\udfff]", value):
            raise self.mistake(f"'{key}' holds half of a \\u surrogate pair. Mend or remove it.")
        return value

    def identifier(self, position: int) -> str:
        """Return the record's `id` or `task_id`, or else its position, as text."""
        given = self.fields.get("id", self.fields.get("task_id"))
        return str(position if given is None else given).strip()

    def children(self, name: str) -> list["Record"]:
        """Return the objects in a list field as records of their own."""
        items = self.fields.get(name)
        if not isinstance(items, list):
            raise self.mistake(f"'{name}' must be a list, got {items!r:.40}.")
        return [Record.of(item, f"{self.where} {name}[{i}]") for i, item in enumerate(items)]
