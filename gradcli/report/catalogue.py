"""Every kind of finding: its severity, its meaning and an example."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from gradcli.report.model import Severity


@dataclass(frozen=True)
class Entry:
    """The description of one finding's code, with a broken and a fixed example."""

    code: str
    severity: Severity
    summary: str
    explanation: str
    help: str
    command: str = ""
    example: str = ""
    """A diff: lines that start with `-` are the bug, lines that start with `+` its fix."""

    @property
    def broken(self) -> str:
        return self._without("+")

    @property
    def fixed(self) -> str:
        return self._without("-")

    def _without(self, sign: str) -> str:
        lines = self.example.splitlines()
        return "".join(f"{line[2:]}\n" for line in lines if not line.startswith(sign))


def read_table(path: Path) -> dict[str, Any]:
    return dict(yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


@cache
def catalogue() -> dict[str, Entry]:
    data = read_table(Path(__file__).with_suffix(".yaml"))
    return {code: Entry(code, **entry) for code, entry in data.items()}
