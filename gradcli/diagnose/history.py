"""One list of findings from the findings of many steps."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from gradcli.report.findings import identity
from gradcli.report.model import Finding


def over_steps(steps: list[list[Finding]]) -> list[Finding]:
    """Each finding once, with the step where it first appeared."""
    if len(steps) == 1:
        return steps[0]
    merged: dict[Hashable, Finding] = {}
    spoilt = False
    for number, findings in enumerate(steps):
        for found in findings:
            key = identity(found)
            if spoilt and found.code == "non-finite":  # NaN weights spoil every later step
                key = next(k for k, first in merged.items() if first.code == "non-finite")
            first = merged.setdefault(key, replace(found, step=number))
            first.last_step = number if number < len(steps) - 1 else None
        spoilt |= any(found.code == "non-finite" for found in findings)
    for found in merged.values():
        if (
            found.last_step is not None
            and found.code in ("zero-gradient", "vanishing")
            and not spoilt
        ):
            found.severity = "info"
            found.notes.append(f"it was gone by step {found.last_step + 1}")
    return list(merged.values())
