"""Places in the user's code."""

from __future__ import annotations

import linecache
import os
from typing import NamedTuple

from gradcli.report.model import Location


class Frame(NamedTuple):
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
    return Location(shown_path(file), line, source, label)


def shown_path(file: str) -> str:
    inside = os.path.abspath(file).startswith(os.path.join(os.getcwd(), ""))
    return os.path.relpath(file) if inside else file
