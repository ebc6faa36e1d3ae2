"""How a value travels through the statements of one function, by the names in its source."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class Statement:
    lines: range
    reads: set[str]
    binds: set[str]
    returns: bool
    steers: range  # the body of a branch or loop
    picks: set[str]  # names that select something to call, as in `self.experts[i](x)`


def spread(
    statements: list[Statement], tainted: set[str], line: int | None
) -> tuple[list[Statement], set[str]]:
    """The statements that a line or the tainted names lead to, and the names tainted by them."""
    reached: list[Statement] = []
    while fresh := [s for s in statements if line in s.lines or s.reads & tainted]:
        statements = [s for s in statements if s not in fresh]
        reached += fresh
        tainted.update(*(statement.binds for statement in fresh))
    return reached, tainted


def statements_in(body: list[ast.stmt]) -> Iterator[Statement]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        inner = [s for part in ("body", "orelse", "finalbody") for s in getattr(node, part, [])]
        head = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        parts = [part for expression in head for part in ast.walk(expression)]
        end = (node.end_lineno or node.lineno) + 1
        last = max(inner[0].lineno, node.lineno + 1) if inner else end
        binds = {_name(p) for p in parts if isinstance(getattr(p, "ctx", None), ast.Store)}
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            method = node.value.func
            if isinstance(method, ast.Attribute) and method.attr in _FILLS:
                binds.add(_name(method.value))
        callees = [p.func for p in parts if isinstance(p, ast.Call)]
        indices = [callee.slice for callee in callees if isinstance(callee, ast.Subscript)]
        yield Statement(
            lines=range(node.lineno, last),
            reads={_name(p) for p in parts if isinstance(getattr(p, "ctx", None), ast.Load)} - {""},
            binds=binds - {"", "self"},
            returns=isinstance(node, ast.Return),
            steers=range(last, end) if isinstance(node, ast.If | ast.While | ast.For) else range(0),
            picks={_name(part) for index in indices for part in ast.walk(index)},
        )
        yield from statements_in(inner)


_FILLS = ("append", "extend", "insert", "add", "update", "setdefault")


def _name(node: ast.AST) -> str:
    """`h` for `h[0].x`, and `self.scale` for `self.scale[0]`."""
    while isinstance(node, ast.Subscript | ast.Attribute):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            return f"self.{node.attr}"
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""
