"""Work out which numbers and strings a Python expression may stand for, without running it."""

import ast
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from tritonproof.core.constants import Value

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    # In floats, which overflow at once where integers would fill the memory.
    ast.Pow: math.pow,
    ast.LShift: lambda number, bits: number * math.pow(2, bits),
}
# Calls that give their argument back, in another type or container.
_NUMBER_CALLS = {"int", "float", "round", "float32", "float64", "int32", "int64"}
_CONTAINER_CALLS = {"set", "frozenset", "tuple", "list", "sorted", "array", "asarray", "tensor"}
_LOOKUPS = {"get", "getenv", "pop"}
_MOST_VALUES = 256
_MOST_OPERANDS = 4
_LARGEST = 2.0**53


def name_of(node: ast.AST) -> str | None:
    """Return the last word of `limit`, `self.limit` or `settings.limit`."""
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else None


def as_number(value: Any) -> int | float | None:
    """Return a finite number, or a string that spells one, as an int if it is whole."""
    with suppress(ValueError, TypeError, OverflowError):
        number = float(value)
        if not isinstance(value, bool) and abs(number) < _LARGEST:
            return int(number) if number == int(number) else number
    return None


def bindings_in(tree: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Yield each name with each expression that it is given, as a variable or as an argument."""
    functions = {n.name: n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                yield from _assigned(target, node.value)
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
            yield from _assigned(node.target, node.value)
        elif isinstance(node, ast.For | ast.comprehension):
            is_tuple = isinstance(node.target, ast.Tuple)
            for target in node.target.elts if is_tuple else [node.target]:  # type: ignore[attr-defined]
                yield from _assigned(target, node.iter)
        elif isinstance(node, ast.arguments):
            names = (each.arg for each in node.args[::-1])
            yield from zip(names, node.defaults[::-1], strict=False)
            pairs = zip(node.kwonlyargs, node.kw_defaults, strict=True)
            yield from ((each.arg, default) for each, default in pairs if default)
        elif isinstance(node, ast.Call) and (called := functions.get(name_of(node.func) or "")):
            names = (each.arg for each in called.args.args if each.arg not in ("self", "cls"))
            yield from zip(names, node.args, strict=False)
            yield from ((each.arg, each.value) for each in node.keywords if each.arg)


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if name := name_of(target):
        yield name, value
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for each, own in zip(target.elts, value.elts, strict=False):
            yield from _assigned(each, own)


class Folder:
    """A name stands for all that it is given in any scope, and a list for its items."""

    def __init__(self, trees: Iterable[ast.AST]) -> None:
        self._bound: dict[str, list[ast.expr]] = defaultdict(list)
        for tree in trees:
            for name, value in bindings_in(tree):
                self._bound[name].append(value)
        self._known: dict[str, list[Value]] = {}

    def values(self, node: ast.AST | None) -> list[Value]:
        """Return what the expression may be. That is nothing if it depends on the input."""
        return list(dict.fromkeys(self._values(node)))[:_MOST_VALUES]

    def _of_all(self, nodes: Iterable[ast.AST | None]) -> list[Value]:
        return [value for node in nodes for value in self.values(node)]

    def _values(self, node: ast.AST | None) -> list[Value]:
        match node:
            case ast.Constant(value=value):
                return _literal(value)
            case ast.Name(id=name) | ast.Attribute(attr=name):
                return self._named(name)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return [-each for each in self.values(operand) if not isinstance(each, str)]
            case ast.BinOp():
                return self._computed(node)
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                return self._of_all(items)
            case ast.Dict(keys=keys, values=values):
                return self._of_all([*keys, *values])
            case ast.IfExp(body=body, orelse=other):
                return self._of_all([body, other])
            case ast.Subscript(value=container):
                return _numbers(v for v in self.values(container) if not isinstance(v, str))
            case ast.Call():
                return self._called(node)
        return []

    def _named(self, name: str) -> list[Value]:
        if name not in self._known:
            # A name that is made from itself, as a counter is, adds nothing to itself.
            self._known[name] = []
            self._known[name] = self._of_all(self._bound.get(name, ()))
        return self._known[name]

    def _computed(self, node: ast.BinOp) -> list[Value]:
        compute = _OPERATORS.get(type(node.op))
        sides = (self.values(side)[:_MOST_OPERANDS] for side in (node.left, node.right))
        results: list[Value] = []
        for left, right in product(*sides):
            if isinstance(left, str) and isinstance(right, str) and compute is operator.add:
                results += [left + right] if len(left + right) < _MOST_VALUES else []
            elif compute and not (isinstance(left, str) or isinstance(right, str)):
                with suppress(ArithmeticError, ValueError):
                    results += _numbers([compute(left, right)])
        return results

    def _called(self, node: ast.Call) -> list[Value]:
        name = name_of(node.func)
        owner = node.func.value if isinstance(node.func, ast.Attribute) else None
        if name in _NUMBER_CALLS:
            return _numbers(self._of_all(node.args[:1]))
        if name in _CONTAINER_CALLS:
            return self._of_all(node.args[:1])
        if name in _LOOKUPS:
            return self._of_all(node.args[1:2])
        if name in ("items", "keys", "values", "encode", "decode", "lower"):
            return self.values(owner)
        if name == "split" and isinstance(owner, ast.Constant):
            return [*str(owner.value).replace(",", " ").split()]
        return []


def _numbers(values: Iterable[Any]) -> list[Value]:
    return [number for each in values if (number := as_number(each)) is not None]


def _literal(value: Any) -> list[Value]:
    if isinstance(value, bytes):
        return [value.decode(errors="ignore")]
    return [value] if isinstance(value, str) else _numbers([value])
