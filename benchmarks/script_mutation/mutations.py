"""List every small change to a script: a constant, comparison, axis, slice or statement."""

import ast
import copy
from dataclasses import dataclass

_COMPARISONS = {
    ast.Lt: (ast.LtE, ast.Gt),
    ast.LtE: (ast.Lt, ast.GtE),
    ast.Gt: (ast.GtE, ast.Lt),
    ast.GtE: (ast.Gt, ast.LtE),
    ast.Eq: (ast.NotEq,),
    ast.NotEq: (ast.Eq,),
    ast.In: (ast.NotIn,),
    ast.NotIn: (ast.In,),
}
_DROPPABLE = ast.Assign | ast.AugAssign | ast.Expr | ast.If | ast.For


@dataclass(frozen=True)
class Mutation:
    """A script with one change."""

    kind: str
    description: str
    source: str


def mutations_of(source):
    """Yield each distinct mutation."""
    tree = ast.parse(source)
    seen = {ast.unparse(tree)}
    for place, node in enumerate(ast.walk(tree)):
        for kind, new in _replacements(node):
            changed = copy.deepcopy(tree)
            old = list(ast.walk(changed))[place]
            mutated = ast.unparse(ast.fix_missing_locations(_Replacer(old, new).visit(changed)))
            if mutated not in seen:
                seen.add(mutated)
                words = f"line {node.lineno}: `{_brief(node)}` becomes `{_brief(new)}`"
                yield Mutation(kind, words, mutated)


class _Replacer(ast.NodeTransformer):
    def __init__(self, old, new):
        self._old = old
        self._new = new

    def visit(self, node):
        return self._new if node is self._old else super().visit(node)


def _brief(node):
    return ast.unparse(node).splitlines()[0][:60]


def _with(node, **fields):
    changed = copy.deepcopy(node)
    vars(changed).update(fields)
    return changed


def _replacements(node):
    if isinstance(node, ast.Constant):
        yield from (("constant", ast.Constant(value)) for value in _other_values(node.value))
    elif isinstance(node, ast.Compare):
        for other in _COMPARISONS.get(type(node.ops[0]), ()):
            yield "comparison", _with(node, ops=[other(), *node.ops[1:]])
    elif isinstance(node, ast.keyword) and node.arg == "axis":
        yield from (("axis", _with(node, value=ast.Constant(axis))) for axis in (0, 1, -1))
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "transpose":
        if len(node.args) > 2:
            yield "axis", _with(node, args=[*node.args[:-2], node.args[-1], node.args[-2]])
    elif isinstance(node, ast.Slice):
        yield from (("slice", each) for each in _other_slices(node))
    elif isinstance(node, _DROPPABLE):
        yield "dropped statement", ast.Pass()


def _other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, value - 1, value * 2, value // 2]
    if isinstance(value, float):
        return [value * 1.25, value * 0.8, value * 2]
    return [value[:-1], value + "s"] if isinstance(value, str) else []


def _other_slices(node):
    one = ast.Constant(1)
    yield _with(node, lower=ast.BinOp(node.lower, ast.Add(), one) if node.lower else one)
    yield _with(
        node, upper=ast.BinOp(node.upper, ast.Sub(), one) if node.upper else ast.Constant(-1)
    )
    yield _with(node, lower=None)
    yield _with(node, upper=None)
