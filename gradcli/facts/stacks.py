"""Places in the user's code."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gradcli.report.model import Location

_base_folders: list[str] = []


class Frame(NamedTuple):
    """A line of source on a stack. `library` is True in an installed package."""

    file: str
    line: int
    function: str = ""
    library: bool = False


Stack = tuple[Frame, ...]
"""The frames outside torch and gradcli, innermost first."""


def site(stack: Stack) -> tuple[str, int] | None:
    return (stack[0].file, stack[0].line) if stack else None


def location(stack: Stack, label: str = "") -> Location | None:
    if not stack:
        return None
    file, line = stack[0][:2]
    source = linecache.getline(file, line).rstrip()[:300]
    file, cell = cell_of(file) or (file, None)
    return Location(shown_path(file), line, source, label, cell)


def cell_file(notebook: str, number: int) -> str:
    """The file name that a cell of a saved notebook is compiled under."""
    return f"{notebook}:cell {number}"


def cell_of(file: str) -> tuple[str, int] | None:
    """If code was compiled from a cell: its notebook, or its prompt in a kernel, and its number."""
    if saved := re.fullmatch(r"(.+\.ipynb):cell (\d+)", file, re.IGNORECASE):
        return saved[1], int(saved[2])
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    named = shell and shell.compile.format_code_name(file)
    if named and (prompt := re.fullmatch(r"In\[(\d+)\]", named[1])):
        return prompt[0], int(prompt[1])
    return None


def shown_path(file: str) -> str:
    folder = base_folder()
    inside = os.path.abspath(file).startswith(os.path.join(folder, ""))
    return os.path.relpath(file, folder) if inside else file


def base_folder() -> str:
    """The folder that paths in a report are relative to."""
    return _base_folders[-1] if _base_folders else os.getcwd()


@contextmanager
def paths_relative_to(folder: str) -> Iterator[None]:
    """Inside, a place keeps its name though the script changes its working directory."""
    _base_folders.append(folder)
    try:
        yield
    finally:
        _base_folders.pop()
