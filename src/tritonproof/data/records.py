"""A row of a user's data, with its place for error messages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tritonproof.errors import InputError


def _plain(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


@dataclass(frozen=True)
class Record:
    fields: Mapping[str, Any]
    where: str

    @classmethod
    def of(cls, value: object, where: str) -> "Record":
        """Field names are read without regard to case or spacing."""
        if not isinstance(value, Mapping):
            raise InputError(
                f"{where}: expected an object with named fields, got {value!r:.40}. "
                'Write each example as {"field": ...}.'
            )
        fields = {_plain(name): item for name, item in value.items()}
        if len(fields) < len(value):
            raise InputError(f"{where}: two fields differ only in case or spacing. Keep one.")
        return cls(fields, where)

    def mistake(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")

    def text(self, name: str) -> str:
        if name not in self.fields:
            found = ", ".join(self.fields) or "none"
            raise self.mistake(f"the field '{name}' is missing (found: {found:.200}). Add it.")
        value = self.fields[name]
        if not isinstance(value, str) or not value.strip():
            raise self.mistake(f"'{name}' must be text that is not empty, got {value!r:.40}.")
        if re.search("[\ud800-\udfff]", value):
            raise self.mistake(f"'{name}' holds half of a \\u surrogate pair. Mend or remove it.")
        return value

    def children(self, name: str) -> list["Record"]:
        items = self.fields.get(name)
        if not isinstance(items, list):
            raise self.mistake(f"'{name}' must be a list, got {items!r:.40}.")
        return [Record.of(item, f"{self.where} {name}[{i}]") for i, item in enumerate(items)]
