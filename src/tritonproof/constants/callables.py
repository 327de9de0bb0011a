"""Find the constants in the source of a reference that is the user's own code."""

import ast
import inspect
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from tritonproof.constants.folding import name_of
from tritonproof.constants.python_source import constants_in, parsed_file
from tritonproof.core.constants import Constant

_MOST_FILES = 64
_Definition = ast.FunctionDef | ast.ClassDef | ast.Lambda


def constants_in_code(given: Any, files: Collection[Path]) -> list[Constant]:
    """Return the constants in the object's own source, and in the files that its factory ran."""
    trees = {path.name: parsed_file(path) for path in sorted(files)[:_MOST_FILES]}
    in_files = constants_in({label: tree for label, tree in trees.items() if tree})
    return list(dict.fromkeys([*in_files, *_constants_in_object(given)]))


def _constants_in_object(given: Any) -> list[Constant]:
    """Return those in a function or in an object's class, and in what it names in its file.

    The rest of that file, which may be a module of tests, has nothing to do with it.
    """
    own = inspect.unwrap(given) if inspect.isroutine(given) else type(given)
    with suppress(TypeError, OSError):
        path = Path(inspect.getsourcefile(own) or "")
        tree = None if "site-packages" in path.parts else parsed_file(path)
        if tree:
            lines = _lines_used(tree, inspect.getsourcelines(own)[1])
            return [each for each in constants_in({path.name: tree}) if each.line in lines]
    return []


def _lines_used(tree: ast.Module, start: int) -> set[int]:
    definitions = [node for node in ast.walk(tree) if isinstance(node, _Definition)]
    at_top: dict[str | None, ast.stmt] = {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            at_top[node.name] = node
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            at_top[node.targets[0].id] = node
    used: list[ast.stmt | ast.expr] = [
        node
        for node in definitions
        if start in (each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    ]
    for each in used:
        named = (at_top.get(name_of(inner)) for inner in ast.walk(each))
        used += [found for found in dict.fromkeys(named) if found and found not in used]
    return {line for each in used for line in range(each.lineno, (each.end_lineno or 0) + 1)}
