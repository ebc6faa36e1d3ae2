"""Follow a value that left torch, as a Python number or an array, back into it.

The tracer recognises a number that comes back as it left. What Python computes from it is out of
sight, and the source shows where that goes: a number that is only logged reaches no op.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from gradcli.diagnose.pass_rules.statements import Path, Spread, enclosing, path_of, source_of
from gradcli.facts import ops
from gradcli.facts.stacks import Stack
from gradcli.facts.trace import Trace, Value

Line = tuple[str, int]


def reentries(trace: Trace, proven: bool) -> dict[Value, list[Value]]:
    """For each value, the escapes whose data may have gone into it, or let it be made.

    A link is `proven` if the op's own line reads a variable that the data was assigned to. That
    leaves out the ops of functions which the line calls, and data that is kept in some object.
    """
    steering = not proven
    by_stack, on_line, links = defaultdict(list), defaultdict(list), defaultdict(list)
    for escape in trace.escapes:
        if steering or escape.op not in ops.DISCRETE_ESCAPES:
            by_stack[escape.stack].append(escape)
    if by_stack:
        for value in trace.values:
            for frame in value.stack[:1] if proven else value.stack:
                on_line[frame.file, frame.line].append(value)

    for stack, escapes in by_stack.items():
        used, steered = _lines_reached(stack, proven, tuple(map(source_of, stack)))
        steered = steered if steering else set()
        for line in used | steered:
            linked: dict[tuple[Stack, str], int] = defaultdict(int)
            for value in on_line[line]:
                if value.foreign or line in steered:
                    key = value.stack, value.op
                    while linked[key] < len(escapes) and escapes[linked[key]].time < value.time:
                        links[value].append(escapes[linked[key]])
                        linked[key] += 1
    return links


@lru_cache(maxsize=256)
def _lines_reached(stack: Stack, proven: bool, _: tuple[str, ...]) -> tuple[set[Line], set[Line]]:
    """The lines that use the escaped value, and the lines that it decides to run.

    Every step asks again, and a trainer's class takes a second to follow. So the answer is kept
    for as long as the files stay the same.
    """
    used: set[Line] = set()
    steered: set[Line] = set()
    inner, callee = Spread(None, returned=True), None
    for frame in stack:
        scopes = enclosing(frame)
        filled = set(_filled(scopes[-1], frame.line, callee, set() if proven else inner.stored))
        if not (inner.returned or filled):
            break
        spread = Spread(frame.line if inner.returned else None, {frame.line: filled})
        spread.callee = getattr(callee, "name", None)
        spread.follow(scopes[-1].body, set())
        lasting = {path for path in spread.stored if path[0] == "self" and path[1:]}
        if lasting and scopes[1:] and not proven:
            for method in scopes[-2].body:
                other = Spread(None, lines=spread.lines, steered=spread.steered)
                other.follow(getattr(method, "body", []), lasting)
        used.update((frame.file, line) for line in spread.lines)
        steered.update((frame.file, line) for line in spread.steered if callee is None)
        inner, callee = spread, scopes[-1]
    return used, steered


def _filled(caller: Any, line: int, callee: Any, stored: set[Path]) -> Iterator[Path]:
    """The caller's own paths for what a function has stored in its arguments, or in a global."""
    if not isinstance(callee, ast.FunctionDef):
        return
    names = [each.arg for each in (*callee.args.posonlyargs, *callee.args.args)]
    own = {n.id for n in ast.walk(callee) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
    own -= {
        n for s in ast.walk(callee) if isinstance(s, ast.Global | ast.Nonlocal) for n in s.names
    }
    yield from (path for path in stored if path[0] not in (*own, *names))
    calls = [n for n in ast.walk(caller) if isinstance(n, ast.Call) and n.lineno == line]
    for call in [c for c in calls if path_of(c.func)[-1:] == (callee.name,)] or calls:
        target = path_of(call.func)
        receiver = target[:-1] if target[-1:] == (callee.name,) else target
        given = dict(
            zip(names, ([receiver] if names[:1] == ["self"] else []) + [*map(path_of, call.args)])
        )
        given |= {each.arg: path_of(each.value) for each in call.keywords if each.arg}
        yield from (given[p[0]] + p[1:] for p in stored if given.get(p[0]) and p[0] not in own)
