"""Every kind of finding: its severity, its meaning and an example."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from gradcli.report.model import Finding, Severity


@dataclass(frozen=True)
class Entry:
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


@cache
def catalogue() -> dict[str, Entry]:
    text = Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8")
    data = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {code: Entry(code, **entry) for code, entry in data.items()}


def finding(code: str, message: str, **details: Any) -> Finding:
    """A finding with its catalogue entry's severity and help, unless `details` gives others."""
    entry = catalogue()[code]
    defaults: dict[str, Any] = {"severity": entry.severity, "help": entry.help}
    return Finding(code=code, message=message, **(defaults | details))
