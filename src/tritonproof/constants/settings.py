"""Find the constants in a config's parameters, and in the small files that a script reads."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from tritonproof.constants import privacy
from tritonproof.constants.folding import as_number
from tritonproof.core.constants import Constant, Rank, Value
from tritonproof.errors import InputError
from tritonproof.text_files import read_text

SUFFIXES = (".json", ".yaml", ".yml", ".txt")
_MAX_BYTES = 64 << 10
_MOST_OF_A_KIND = 64
# YAML's aliases can make a small file stand for any number of values.
_MOST_LEAVES = 10_000


def constants_in_parameters(parameters: Mapping[str, str], label: str) -> list[Constant]:
    """Return what the parameters hold, each of which may be JSON or a list with commas."""

    def decoded(text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return [part.strip() for part in text.split(",")]

    return _constants({key: decoded(text) for key, text in parameters.items()}, label)


def constants_in_file(path: Path, label: str) -> list[Constant]:
    """Return the values in JSON or YAML, or the lines of a text. A large file holds data."""
    if privacy.is_secret_setting(path.stem):
        return []
    with suppress(InputError, ValueError, RecursionError, yaml.YAMLError):
        text = read_text(path, _MAX_BYTES, "utf-8")
        if path.suffix == ".txt":
            return _constants(text.splitlines(), label)
        return _constants(
            json.loads(text) if path.suffix == ".json" else yaml.safe_load(text), label
        )
    return []


def _constants(settings: Any, label: str) -> list[Constant]:
    numbers: dict[Value, None] = {}
    words: dict[Value, None] = {}
    for leaf in islice(_leaves(settings), _MOST_LEAVES):
        if (number := as_number(leaf)) is not None:
            numbers[number] = None
        elif isinstance(leaf, str) and privacy.is_plain_words(leaf):
            words[leaf] = None
    values = [*islice(numbers, _MOST_OF_A_KIND), *islice(words, _MOST_OF_A_KIND)]
    return [Constant(value, label, None, Rank.LISTED) for value in values]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if not privacy.is_secret_setting(str(key))]
    if isinstance(value, list) and value:
        for item in value:
            yield from _leaves(item)
    else:
        yield value
