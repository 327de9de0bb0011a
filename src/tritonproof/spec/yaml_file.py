"""Read YAML strictly, and remember the line of every key."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tritonproof.errors import InputError
from tritonproof.text_files import read_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_NODES = 100_000

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Origin:
    """The file that settings came from, and the line of each key, for error messages."""

    path: Path | None = None
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def prefix(self, key: KeyPath) -> str:
        """Return 'file:line: ' for the nearest enclosing key that the file has, or else ''."""
        while key and key not in self.lines:
            key = key[:-1]
        return f"{self.path}:{self.lines[key]}: " if key else ""


class _Loader(yaml.SafeLoader):
    """A safe loader that reads numbers as YAML 1.2 does, such as 1e-3, and dates as text."""

    def construct_number(self, node: yaml.ScalarNode) -> float:
        """Read a float, and keep its spelling."""
        number = WrittenFloat(self.construct_yaml_float(node))
        number.text = node.value
        return number

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        """Read an integer, in base ten even if it has a leading zero."""
        # YAML 1.1 reads 010 as eight.
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


class WrittenFloat(float):
    """A number that remembers its spelling, since release 24.10 is not release 24.1."""

    text: str


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+0123456789."),
)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_yaml(path: Path) -> tuple[dict[str, Any], Origin]:
    """Return the mapping in a YAML file, and the line of each of its keys."""
    origin = Origin(path)
    try:
        loader = _Loader(read_text(path, MAX_BYTES))
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise InputError(
                f"{path}:1: a spec is a list of 'key: value' lines, such as 'model: ./my-model'."
            )
        _index(root, origin)
        return loader.construct_document(root), origin
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{path}:{line}: not valid YAML: {error.problem}. "
            "Indent with spaces, and quote text that holds ':' or '#'."
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}.") from error
    except RecursionError as error:
        raise _too_deep(origin) from error


def _index(root: yaml.Node, origin: Origin) -> None:
    """Record lines, counting every use of an alias, so that a small file cannot explode."""
    pending: list[tuple[KeyPath, yaml.Node]] = [((), root)]
    for _ in range(MAX_NODES):
        if not pending:
            return
        key, node = pending.pop()
        if len(key) > MAX_DEPTH:
            raise _too_deep(origin)
        for step, line, child in _children(node):
            if (*key, step) in origin.lines:
                raise InputError(
                    f"{origin.path}:{line}: '{step}' is already set on line "
                    f"{origin.lines[*key, step]}. Keep one of the two."
                )
            origin.lines[*key, step] = line
            pending.append(((*key, step), child))
    raise InputError(f"{origin.path} expands to over {MAX_NODES:,} values. Use fewer aliases.")


def _children(node: yaml.Node) -> list[tuple[str | int, int, yaml.Node]]:
    if isinstance(node, yaml.MappingNode):
        return [
            (key.value if isinstance(key.value, str) else "?", key.start_mark.line + 1, value)
            for key, value in node.value
        ]
    if isinstance(node, yaml.SequenceNode):
        return [(index, item.start_mark.line + 1, item) for index, item in enumerate(node.value)]
    return []


def _too_deep(origin: Origin) -> InputError:
    return InputError(f"{origin.path} nests deeper than {MAX_DEPTH} levels. Flatten it.")
