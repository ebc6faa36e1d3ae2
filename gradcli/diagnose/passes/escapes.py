"""Follow a value that left torch, as a Python number or an array, back into it.

The tracer sees `.item()` and `.numpy()`, and it sees Python data enter an op, but not what lies
between. The source code shows that: a number that is only logged is named by no statement that
computes a tensor.
"""

from __future__ import annotations

import ast
from collections import defaultdict

from gradcli.diagnose.passes.statements import spread, statements_in
from gradcli.diagnose.source import enclosing
from gradcli.facts.trace import Stack, Trace, Value

Line = tuple[str, int]


def reentries(facts: Trace) -> dict[Value, list[Value]]:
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


def _lines_reached(stack: Stack) -> tuple[set[Line], set[Line]]:
    """The lines that use the escaped value, and the lines that it decides to run."""
    used: set[Line] = set()
    steered: set[Line] = set()
    for depth, frame in enumerate(stack):
        scopes = enclosing(frame)
        own = list(statements_in(scopes[-1].body))
        in_class = len(scopes) > 1 and isinstance(scopes[-2], ast.ClassDef)
        methods = [m for m in scopes[-2].body if isinstance(m, ast.FunctionDef)] if in_class else []
        reached, tainted = spread(own, set(), frame.line)
        returns = any(statement.returns for statement in reached)
        if attributes := {name for name in tainted if name.startswith("self.")}:
            for method in methods:
                reached += spread(list(statements_in(method.body)), set(attributes), None)[0]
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
