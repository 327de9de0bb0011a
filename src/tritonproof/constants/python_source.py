"""Find the constants in Python source, and what each is used for."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from tritonproof.constants import privacy
from tritonproof.constants.folding import Folder, bindings_in, name_of
from tritonproof.constants.patterns import examples_of
from tritonproof.core.constants import Constant, Rank, Use, Value

MAX_SOURCE_BYTES = 1 << 20
_LONG_LIST = 32
# Calls whose arguments bound a number, or are looked for in a text.
_BOUNDING = {
    *("min", "max", "minimum", "maximum", "clip", "clamp", "isin", "isclose", "digitize"),
    *("range", "truncate", "enable_truncation", "thumbnail", "divmod", "islice", "shorten"),
    *("eq", "ne", "lt", "le", "gt", "ge", "equal", "greater", "less", "slice"),
}
_SEARCHING = {
    *("startswith", "endswith", "replace", "split", "rsplit", "partition", "rpartition", "count"),
    *("strip", "lstrip", "rstrip", "find", "rfind", "index", "removeprefix", "removesuffix"),
    *("maketrans", "intersection", "isdisjoint", "discard", "remove"),
}
_LIMIT_NAME = re.compile(r"max|min|limit|thresh|length|stride|top_?k|duration")
_SIZE_NAMES = {"len", "shape", "size", "width", "height", "numel", "nbytes", "ndim"}

# An expression that decides what is done with an input, and what it is held against.
_Site = tuple[ast.AST | None, Use]


def parsed(source: bytes) -> ast.Module | None:
    """Return the tree of some source, or None if it is too large or is no Python."""
    unreadable = (SyntaxError, ValueError, RecursionError, MemoryError)
    with suppress(*unreadable), warnings.catch_warnings(action="ignore"):
        return ast.parse(source) if len(source) <= MAX_SOURCE_BYTES else None
    return None


def parsed_file(path: Path) -> ast.Module | None:
    """Do the same for a file, which may be unreadable."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= MAX_SOURCE_BYTES:
            return parsed(path.read_bytes())
    return None


def constants_in(trees: Mapping[str, ast.Module]) -> list[Constant]:
    """Return the constants of these files, which share their names. Each key is a file's label."""
    found: list[Constant] = []
    # Source can be nested deeper than it can be walked. What was found by then is kept.
    with suppress(RecursionError):
        folder = Folder(trees.values())
        secrets = {value for tree in trees.values() for value in _secrets(tree, folder)}
        for label, tree in trees.items():
            own = (*_deciding(label, tree, folder), *_others(label, tree, folder))
            found += (each for each in own if each.value not in secrets)
    return [c for c in found if not isinstance(c.value, str) or privacy.may_be_sent(c.value)]


def _secrets(tree: ast.Module, folder: Folder) -> Iterator[Value]:
    settings = list(bindings_in(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            settings += [(str(k.value), v) for k, v in pairs if isinstance(k, ast.Constant)]
        elif isinstance(node, ast.keyword):
            settings.append((node.arg or "", node.value))
        elif isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            if any(privacy.is_secret_name(name_of(side) or "") for side in sides):
                settings += [("secret", side) for side in sides]
    for name, value in settings:
        # A loop's `token` or `key` is one of a list of words.
        is_one = len(values := folder.values(value)) == 1
        if privacy.is_secret_name(name) or (is_one and privacy.is_secret_setting(name)):
            yield from (each for each in values if isinstance(each, str))


def _deciding(label: str, tree: ast.Module, folder: Folder) -> Iterator[Constant]:
    for node in ast.walk(tree):
        line = getattr(node, "lineno", None)
        for expression, use in _sites(node):
            values = _parts(expression, folder)
            rank = Rank.LISTED if len(values) > _LONG_LIST else Rank.DECIDING
            for value in values:
                # A negative bound of a slice counts from the end.
                own = abs(value) if use == "size" and not isinstance(value, str) else value
                yield Constant(own, label, line, rank, use)
        for pattern in _patterns(node, folder):
            yield from (Constant(text, label, line, Rank.DECIDING) for text in examples_of(pattern))


def _parts(node: ast.AST | None, folder: Folder) -> list[Value]:
    """In `30 * rate`, the 30 counts though the rate is not known."""
    values = folder.values(node)
    if not values and isinstance(node, ast.BinOp):
        return [*_parts(node.left, folder), *_parts(node.right, folder)]
    return values


def _sites(node: ast.AST) -> Iterator[_Site]:
    match node:
        case ast.Compare(left=ast.Name(id="__name__")):
            return
        case ast.Compare(left=left, comparators=others):
            use = _use(node)
            yield from ((side, use) for side in (left, *others))
        case ast.Slice(lower=lower, upper=upper, step=step):
            yield from ((bound, "size") for bound in (lower, upper, step))
        case ast.BinOp(op=ast.Mod() | ast.FloorDiv(), right=right):
            yield right, _use(node)
        case ast.MatchValue(value=value):
            yield value, "any"
        case ast.Subscript(value=table, slice=ast.Name() | ast.Call()):
            yield table, "value"
        case ast.keyword(arg=str(name), value=value) if _LIMIT_NAME.search(name):
            yield value, "any"
        case ast.Call():
            yield from _arguments(node)


def _arguments(call: ast.Call) -> Iterator[_Site]:
    match call:
        case ast.Call(func=ast.Attribute(attr="get", value=table), args=[ast.Name(), *_]):
            yield table, "value"
        case ast.Call(func=function) if name_of(function) in _BOUNDING | _SEARCHING:
            if not _is_from_re(function):
                use = _use(call)
                yield from ((argument, use) for argument in call.args)


def _use(node: ast.AST) -> Use:
    is_size = any(name_of(each) in _SIZE_NAMES for each in ast.walk(node))
    return "size" if is_size else "any"


def _is_from_re(function: ast.expr) -> bool:
    return isinstance(function, ast.Attribute) and name_of(function.value) in ("re", "regex")


def _patterns(node: ast.AST, folder: Folder) -> list[str]:
    if not (isinstance(node, ast.Call) and node.args and _is_from_re(node.func)):
        return []
    return [each for each in folder.values(node.args[0]) if isinstance(each, str)]


def _others(label: str, node: ast.AST, folder: Folder, is_name: bool = False) -> Iterator[Constant]:
    """Yield the constants whose use is not known. A key, or a string in a call, is a name."""
    if isinstance(node, ast.Raise | ast.JoinedStr):
        return
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, ast.Constant | ast.BinOp):
        for value in folder.values(node):
            if not isinstance(value, str) or (privacy.is_plain_words(value) and not is_name):
                yield Constant(value, label, node.lineno, Rank.OTHER)
    if isinstance(node, ast.Call):
        is_name = name_of(node.func) not in ("set", "frozenset", "add", "append", "update")
    keys = node.keys if isinstance(node, ast.Dict) else [getattr(node, "slice", None)]
    for child in ast.iter_child_nodes(node):
        yield from _others(label, child, folder, is_name or child in keys)
