"""How a Python value travels through one function, going by its source."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from gradcli.facts.stacks import Frame

SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
FILLS = ("append", "extend", "insert", "add", "update", "setdefault")

Path = tuple[str, ...]
"""A variable and what is taken from it: `stats["gain"].x` is ("stats", "gain", "x")."""


@lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def source_of(frame: Frame) -> str:
    return "".join(linecache.getlines(frame.file))


def enclosing(frame: Frame) -> list[Any]:
    """The module, classes and functions around a line, outermost first."""
    tree = _parse(source_of(frame))
    around: list[ast.AST] = [tree]
    for node in around:
        around += (each for each in ast.iter_child_nodes(node) if _may_hold(each, frame.line))
    return [tree, *(node for node in around if isinstance(node, SCOPES))]


def _may_hold(node: ast.AST, line: int) -> bool:
    if isinstance(node, ast.stmt):
        return node.lineno <= line <= (node.end_lineno or 0)
    return isinstance(node, ast.ExceptHandler | ast.match_case)


@dataclass
class Spread:
    """Where the result of one line goes. An assignment of something else ends its way."""

    line: int | None
    given: dict[int, set[Path]] = field(default_factory=dict)  # filled by a call on that line
    lines: set[int] = field(default_factory=set)  # that use it
    steered: set[int] = field(default_factory=set)  # that run or not because of it
    stored: set[Path] = field(default_factory=set)
    returned: bool = False
    callee: str | None = None  # the function that returns the value to `line`

    def follow(self, body: list[ast.stmt], held: set[Path]) -> set[Path]:
        """From the paths that hold the value before these statements to those that do after."""
        for node in body:
            if isinstance(node, SCOPES):
                continue
            parts = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
            parts += [
                case.body for name in ("handlers", "cases") for case in getattr(node, name, [])
            ]
            loops = isinstance(node, ast.For | ast.While)
            for _ in range(1 + loops):
                held = self._head(node, parts[0], held)
                after = [self.follow(part, held) for part in parts if part]
                always = isinstance(node, ast.With) or (isinstance(node, ast.If) and parts[1])
                held = (set() if always else held).union(*after)
        return held

    def _head(self, node: ast.stmt, body: list[ast.stmt], held: set[Path]) -> set[Path]:
        end = (node.end_lineno or node.lineno) + 1
        lines = range(node.lineno, max(body[0].lineno, node.lineno + 1) if body else end)
        head = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        nodes = [each for expression in head for each in ast.walk(expression)]
        targets = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
        filled = {path for line in lines for path in self.given.get(line, ())}
        self.stored |= filled
        starts = self.line in lines
        reads = bool(held) and _overlap(_reads(head), held)
        if not (starts or reads):
            whole = {path_of(n) for n in targets if not isinstance(n, ast.Subscript)}
            ended = whole if isinstance(node, ast.Assign | ast.AnnAssign) else ()
            return {p for p in held if not any(n and p[: len(n)] == n for n in ended)} | filled
        callees = [n.func for n in nodes if isinstance(n, ast.Call)]
        if reads or not self._only_receives(node, callees):
            self.lines.update(lines)
            methods = (each for each in callees if isinstance(each, ast.Attribute))
            targets += [each.value for each in methods if each.attr in FILLS]
        self.returned |= isinstance(node, ast.Return)
        if isinstance(node, ast.If | ast.While | ast.For):
            self.steered.update(range(lines.stop, end))
        picks = [callee.slice for callee in callees if isinstance(callee, ast.Subscript)]
        if picks and (starts or _overlap(_reads(picks), held)):  # as in `self.experts[i](x)`
            self.steered.update(lines)
        bound = set(filter(None, map(path_of, targets)))
        self.stored |= bound
        return held | bound | filled

    def _only_receives(self, node: ast.stmt, callees: list[ast.expr]) -> bool:
        """In `x = f(g())`, no op under this line is given what `f` returns."""
        call = getattr(node, "value", None)
        if self.callee is None or not isinstance(call, ast.Call):
            return False
        named = [each for each in callees if ast.unparse(each).split(".")[-1] == self.callee]
        return (named or callees) == [call.func]


def path_of(node: ast.AST) -> Path:
    """As far as it is spelt out: `rows[i].x` is only ("rows",)."""
    keys: list[str] = []
    while isinstance(node, ast.Subscript | ast.Attribute):
        if isinstance(node, ast.Attribute):
            keys.insert(0, node.attr)
        elif isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
            keys.insert(0, node.slice.value)
        else:
            keys = []
        node = node.value
    return (node.id, *keys) if isinstance(node, ast.Name) else ()


def _reads(nodes: Iterable[ast.AST], inner: bool = False) -> Iterator[Path]:
    """The longest paths that expressions read. A method reads all of its object."""
    for node in nodes:
        part = isinstance(node, ast.Attribute | ast.Subscript | ast.Name)
        if part and not inner and not isinstance(getattr(node, "ctx", None), ast.Store):
            yield path_of(node)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            yield path_of(node.func.value) if path_of(node.func.value) != ("self",) else ()
        for child in ast.iter_child_nodes(node):
            yield from _reads([child], inner=part and child is getattr(node, "value", None))


def _overlap(read: Iterable[Path], held: set[Path]) -> bool:
    return any(a[: len(b)] == b[: len(a)] for a in read if a for b in held)
