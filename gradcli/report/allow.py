"""Turn the findings that a user has accepted into info."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gradcli.errors import listing
from gradcli.report.catalogue import finding
from gradcli.report.findings import about, by_severity
from gradcli.report.model import Finding, ParameterRow
from gradcli.report.names import matches


@dataclass(frozen=True)
class Allowance:
    code: str | None = None
    parameters: tuple[str, ...] | None = None
    reason: str | None = None

    def __str__(self) -> str:
        return " for ".join(filter(None, [self.code, listing(self.parameters or ())]))

    def covers(self, code: str, names: list[str]) -> bool:
        named = self.parameters is None or any(matches(name, self.parameters) for name in names)
        return named and self.code in (None, code)


def apply_allowances(
    findings: list[Finding], allowances: list[Allowance], rows: list[ParameterRow]
) -> list[Finding]:
    """Split each finding into its allowed part and the rest, and sort by severity."""
    aliases = {row.name: row.aliases for row in rows}
    used = set()
    result = []
    for whole in findings:
        left = whole.subjects or [""]
        for allowance in allowances:
            taken = [s for s in left if allowance.covers(whole.code, [s, *aliases.get(s, [])])]
            if taken:
                used.add(allowance)
                gone = set(taken)
                left = [subject for subject in left if subject not in gone]
                note = f"allowed: {allowance.reason or allowance}"
                result.append(
                    replace(about(whole, taken), severity="info", notes=[*whole.notes, note])
                )
        if left:
            result.append(about(whole, left))
    for allowance in allowances:
        if allowance not in used:
            message = f"the `allow` entry {allowance} matches no finding"
            result.append(finding("unmatched-allow", message))
    return by_severity(result)
