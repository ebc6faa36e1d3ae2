"""Follow a value that left torch, as a Python number or an array, back into it.

The tracer sees `.item()` and `.numpy()`, and it sees Python data enter an op, but not what lies
between. The source code shows that: a number that is only logged is named by no statement that
computes a tensor.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from gradcli.diagnose.source import enclosing
from gradcli.facts.passes import Pass, Stack, Value

Line = tuple[str, int]


def reentries(facts: Pass) -> dict[Value, list[Value]]:
    """For each value, the escapes whose data went into it."""
    by_stack, on_line = defaultdict(list), defaultdict(list)
    for escape in facts.escapes:
        by_stack[escape.stack].append(escape)
    for value in facts.values if by_stack else ():
        for frame in value.stack:
            on_line[frame.file, frame.line].append(value)

    links = defaultdict(list)
    for stack, escapes in by_stack.items():
        used, steered = _lines_reached(stack)
        for line in used | steered:
            linked: dict[tuple[Stack, str], int] = defaultdict(int)
            for value in on_line[line]:
                if value.foreign or line in steered:
                    key = value.stack, value.op
                    while linked[key] < len(escapes) and escapes[linked[key]].time < value.time:
                        links[value].append(escapes[linked[key]])
                        linked[key] += 1
    return links


@dataclass
class _Statement:
    lines: range
    reads: set[str]
    binds: set[str]
    returns: bool
    steers: range  # the body of a branch or loop
    picks: set[str]  # names that select something to call, as in `self.experts[i](x)`


def _lines_reached(stack: Stack) -> tuple[set[Line], set[Line]]:
    """The lines that use the escaped value, and the lines that it decides to run."""
    used: set[Line] = set()
    steered: set[Line] = set()
    for depth, frame in enumerate(stack):
        scopes = enclosing(frame)
        own = list(_statements(scopes[-1].body))
        in_class = len(scopes) > 1 and isinstance(scopes[-2], ast.ClassDef)
        methods = [m for m in scopes[-2].body if isinstance(m, ast.FunctionDef)] if in_class else []
        reached, tainted = _spread(own, set(), frame.line)
        returns = any(statement.returns for statement in reached)
        if attributes := {name for name in tainted if name.startswith("self.")}:
            for method in methods:
                reached += _spread(list(_statements(method.body)), set(attributes), None)[0]
        for statement in reached:
            used.update((frame.file, line) for line in statement.lines)
            if depth == 0:
                picked = statement.picks & (
                    tainted | {""} if frame.line in statement.lines else tainted
                )
                lines = (*statement.steers, *(statement.lines if picked else ()))
                steered.update((frame.file, line) for line in lines)
        if not returns:
            break
    return used, steered


def _spread(
    statements: list[_Statement], tainted: set[str], line: int | None
) -> tuple[list[_Statement], set[str]]:
    reached: list[_Statement] = []
    while fresh := [s for s in statements if line in s.lines or s.reads & tainted]:
        statements = [s for s in statements if s not in fresh]
        reached += fresh
        tainted.update(*(statement.binds for statement in fresh))
    return reached, tainted


def _statements(body: list[ast.stmt]) -> Iterator[_Statement]:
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
        yield _Statement(
            lines=range(node.lineno, last),
            reads={_name(p) for p in parts if isinstance(getattr(p, "ctx", None), ast.Load)} - {""},
            binds=binds - {"", "self"},
            returns=isinstance(node, ast.Return),
            steers=range(last, end) if isinstance(node, ast.If | ast.While | ast.For) else range(0),
            picks={_name(part) for index in indices for part in ast.walk(index)},
        )
        yield from _statements(inner)


_FILLS = ("append", "extend", "insert", "add", "update", "setdefault")


def _name(node: ast.AST) -> str:
    """`h` for `h[0].x`, and `self.scale` for `self.scale[0]`."""
    while isinstance(node, ast.Subscript | ast.Attribute):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            return f"self.{node.attr}"
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""
