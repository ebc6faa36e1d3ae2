"""Compare, narrow and sort findings."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace

from gradcli.report.model import SEVERITIES, Finding
from gradcli.report.names import describe


def identity(found: Finding) -> Hashable:
    """The same cause in another step, or on another rank."""
    if found.code in ("vanishing", "exploding"):
        return found.code
    return found.code, found.severity, str(found.location or found.subjects[:1])


def about(found: Finding, subjects: list[str]) -> Finding:
    """The same finding, said of other parameters."""
    if not found.subjects or subjects == found.subjects:
        return found
    old, new = describe(found.subjects), describe(subjects)
    message = found.message.replace(old, new)
    for singular, plural in ((" gets ", " get "), (" is ", " are ")):
        wrong, right = (plural, singular) if len(subjects) == 1 else (singular, plural)
        message = message.replace(new + wrong, new + right)
    return replace(found, subjects=subjects, message=message)


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda found: SEVERITIES.index(found.severity))
