"""One report for several specs, so that every format can show a whole CI run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gradcli.errors import GradcliError
from gradcli.report.model import Report, Step


def combine(results: dict[str, Report | GradcliError]) -> Report:
    parts: list[dict[str, Any]] = []
    whole = Report({"command": "check", "parts": parts}, [Step(0, None, None, [])], [])
    for name, result in results.items():
        if isinstance(result, GradcliError):
            parts.append({"name": name, "error": str(result)})
            whole.skipped.append(f"{name}: not checked: {result.message}")
            whole.complete = False
            continue
        parts.append({"name": name, **result.source})
        if result.backward_raised:
            parts[-1]["backward_raised"] = True
        whole.source.setdefault("cwd", result.source.get("cwd"))
        whole.steps[0].parameters += [
            replace(row, name=f"{name}:{row.name}") for row in result.steps[-1].parameters
        ]
        whole.findings += [replace(found, spec=name) for found in result.findings]
        whole.skipped += [f"{name}: {note}" for note in result.skipped]
        whole.complete &= result.complete
        whole.backward_raised |= result.backward_raised
    return whole
