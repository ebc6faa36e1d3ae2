"""A finding as data. `wording` turns it into sentences, last of all."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gradcli.facts.stacks import Stack, site
from gradcli.facts.trace import Value
from gradcli.report.catalogue import catalogue
from gradcli.report.model import Severity


class Op(NamedTuple):
    """An op in a cause's evidence, with the class of the torch module that ran it."""

    name: str
    module: str = ""  # the class of the torch layer that ran it

    @classmethod
    def of(cls, value: Value) -> Op:
        return cls(value.op, value.module)


@dataclass(frozen=True)
class Cause:
    """A finding before it is put into words: its code, its reasons and their evidence."""

    code: str
    reasons: tuple[str, ...]  # entries of reasons.yaml, the main one first
    stack: Stack
    subjects: tuple[str, ...]
    severity: Severity
    evidence: Mapping[str, Any]  # what the reasons refer to; no part of a trace
    step: int = 0
    last_step: int | None = None  # set where it was gone by the end
    samples: tuple[int, ...] = ()

    @property
    def key(self) -> Hashable:
        """Equal for the same cause in another pass."""
        place = site(self.stack) or self.subjects[:1]
        unexplained = self.evidence.get("captured_step")  # each replay may show another cause
        return self.code, self.severity, place, self.evidence.get("output"), unexplained

    def plus(self, reason: str, severity: Severity | None = None, **evidence: Any) -> Cause:
        return replace(
            self,
            reasons=(*self.reasons, reason),
            severity=severity or self.severity,
            evidence={**self.evidence, **evidence},
        )

    def carried_by(self, samples: Iterable[int]) -> Cause:
        return replace(self, samples=tuple(samples))

    def of(self, subjects: Iterable[str]) -> Cause:
        return replace(self, subjects=tuple(dict.fromkeys(subjects)))


def cause(
    code: str,
    *reasons: str,
    at: Stack = (),
    of: Iterable[str] = (),
    severity: Severity | None = None,
    step: int = 0,
    **evidence: Any,
) -> Cause:
    severity = severity or catalogue()[code].severity
    return Cause(code, reasons, at, tuple(of), severity, evidence, step)


def merged(found: Iterable[tuple[str, Cause]]) -> list[Cause]:
    """From a cause per parameter to one per fault, at the earliest step of any of them."""
    groups: dict[Hashable, dict[str, Cause]] = {}
    for name, each in found:
        groups.setdefault((each.key, each.reasons[0]), {})[name] = each
    return [min(group.values(), key=lambda c: c.step).of(group) for group in groups.values()]
