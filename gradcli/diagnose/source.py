"""From stacks to locations and source text."""

from __future__ import annotations

import ast
import linecache
import os
from functools import lru_cache
from typing import Any

from gradcli.facts.trace import Frame, Stack, Value
from gradcli.report.catalogue import finding
from gradcli.report.model import Finding, Location

OPERATORS = {
    "data": "`.data`",
    "data=": "assigning to `.data`",
    "Parameter": "`nn.Parameter()`",
    "Variable": "`Variable()`",
    "tensor": "`torch.tensor()`",
    "as_tensor": "`torch.as_tensor()`",
    "autograd.grad": "`torch.autograd.grad()`",
    "CheckpointFunction.apply": "a reentrant checkpoint",
    "TorchScript": "TorchScript",
    "torch.compile": "compiled code",
    "__getitem__": "indexing",
    "__setitem__": "item assignment",
    "state_dict": "`state_dict()`",
    "__deepcopy__": "`deepcopy()`",
    "__array__": "conversion to NumPy",
    "__bool__": "a truth test",
    "__index__": "use as an index",
    "__rdiv__": "`div`",
    "__rsub__": "`sub`",
    "__float__": "conversion to `float`",
    "__int__": "conversion to `int`",
    "": "an op that cannot be traced",
    **dict.fromkeys(("gt", "lt", "ge", "le", "eq", "ne", "__eq__"), "a comparison"),
    **dict.fromkeys(("long", "int", "short", "byte", "bool"), "an integer cast"),
    **{method: f"`.{method}()`" for method in ("detach", "item", "numpy", "tolist", "sample")},
}


def op_text(op: str) -> str:
    return OPERATORS.get(op) or f"`{op.strip('_') if op.startswith('__') else op}`"


def value_text(value: Value) -> str:
    """The op that made a value, and the torch layer that ran it."""
    return op_text(value.op) + (f" (in {value.module})" if value.module else "")


def location(stack: Stack, label: str = "") -> Location | None:
    if not stack:
        return None
    file, line = stack[0][:2]
    source = linecache.getline(file, line).rstrip()[:300]
    inside = os.path.abspath(file).startswith(os.path.join(os.getcwd(), ""))
    return Location(os.path.relpath(file) if inside else file, line, source, label)


def site(stack: Stack) -> tuple[str, int] | None:
    return (stack[0].file, stack[0].line) if stack else None


def found_at(
    stack: Stack, code: str, message: str, also: dict[str, Stack] | None = None, **details: Any
) -> Finding:
    """A finding at a stack's innermost frame. `also` holds other places to show, by label."""
    result = finding(code, message, location=location(stack), **details)
    if (
        stack
        and stack[0].library
        and (caller := location(tuple(f for f in stack if not f.library)))
    ):
        result.notes.append(f"called from {caller}: {caller.source.strip()}")
    for label, other in (also or {}).items():
        if site(other) != site(stack) and (related := location(other, label)):
            result.related.append(related)
    return result


@lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def enclosing(frame: Frame) -> list[Any]:
    """The module, classes and functions around a line, outermost first."""
    tree = _parse("".join(linecache.getlines(frame.file)))
    scopes = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    return [tree] + [
        node
        for node in ast.walk(tree)
        if isinstance(node, scopes) and node.lineno <= frame.line <= (node.end_lineno or 0)
    ]
