"""Compare, narrow and sort findings."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from gradcli.report.model import SEVERITIES, Finding


def identity(found: Finding) -> Hashable:
    """The same cause in another step, or on another rank."""
    if found.code in ("vanishing", "exploding"):
        return found.code
    return found.code, found.severity, str(found.location or found.subjects[:1])


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda found: SEVERITIES.index(found.severity))
