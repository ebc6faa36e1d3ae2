"""Run the source of one notebook cell, with no frame of IPython's between it and gradcli."""

from __future__ import annotations

import ast
import asyncio
import inspect
from typing import Any

from gradcli.runtime.boundary import outermost


def run_cell(shell: Any, source: str, file: str) -> Any:
    """Return the value of its last expression. Its lines keep their numbers."""
    blank_lines = source[: len(source) - len(source.lstrip())].count("\n")
    python = "\n" * blank_lines + shell.transform_cell(source)
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    tree = compile(python, file, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
    parts = [(tree, "exec")]
    if tree.body and isinstance(tree.body[-1], ast.Expr):
        parts.append((ast.Expression(tree.body.pop().value), "eval"))
    value = None
    for part, mode in parts:
        code = compile(part, file, mode, flags, dont_inherit=True)
        value = outermost(eval, code, shell.user_ns)
        if code.co_flags & inspect.CO_COROUTINE:
            value = outermost(asyncio.run, value)
    return value
