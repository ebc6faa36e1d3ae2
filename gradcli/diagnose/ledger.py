"""Weigh the findings of a script's single passes against the rest of its run.

In one pass, a parameter without a gradient is a bug. In a script it may be a skipped branch or the
other half of a GAN, so it stays a suspect until it has had time to clear itself.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace

from gradcli.diagnose import loop as loop_rules
from gradcli.diagnose.loop.overflow import Overflows
from gradcli.diagnose.passes import nograph
from gradcli.diagnose.passes.missing import CODES as MISSING
from gradcli.diagnose.passes.missing import CUTS
from gradcli.facts.events import Career, Loop
from gradcli.facts.trace import Stack, Trace
from gradcli.report.findings import about, identity
from gradcli.report.model import Finding
from gradcli.report.names import say

STREAK = 5  # passes for which a gradient that was healthy must have stayed zero or faded
SHORT_RUN = 50  # passes, in which a rare branch may never be taken
MOST = 200

SYMPTOMS = ("not-in-optimizer", "unregistered", "no-update", "non-leaf")
"""Loop findings that say nothing new of a parameter that already has a finding."""

CAUSED_BY = {"exploding": "non-finite", "graph-reused": "non-leaf", "no-update": "non-leaf"}
"""The first is left out where the second is reported."""


@dataclass
class _Suspect:
    finding: Finding
    since: int
    passes: int = 1
    from_start: bool = True

    def is_ripe(self, final: bool, least: int) -> bool:
        if not final:
            return self.from_start and self.passes >= loop_rules.PATIENCE
        return self.passes >= (least if self.from_start else STREAK)


class Ledger:
    def __init__(self) -> None:
        self.overflows = Overflows()
        self._settled: dict[Hashable, Finding] = {}
        self._passes = 0
        self._missing: dict[str, _Suspect] = {}  # by parameter
        self._zero: dict[str, _Suspect] = {}
        self._scale: dict[str, _Suspect] = {}  # by code
        self._healthy: set[str] = set()  # parameters that have had a live gradient

    def add(
        self, facts: Trace, findings: list[Finding], step: int, urgent: Collection[str]
    ) -> None:
        """`urgent` names the parameters whose missing gradient is about to crash the script."""
        self._passes += 1
        for parameter in facts.with_status("ok"):
            if parameter.row.grad:
                self._healthy.add(parameter.name)
                self._zero.pop(parameter.name, None)
        codes = {found.code for found in findings}
        if not facts.failure and "non-finite" not in codes:
            self._scale = {code: kept for code, kept in self._scale.items() if code in codes}
        for found in findings:
            if (
                found.code in MISSING
                and not facts.failure
                and any(n in urgent for n in found.subjects)
            ):
                self._settle(found, step)
            elif found.code in MISSING:
                for name in found.subjects:
                    _suspect(self._missing, name, found, step, from_start=True)
            elif found.code == "zero-gradient":
                self._add_zeros(facts, found, step)
            elif found.code == "exploding" and self._passes > 1 and found.code not in self._scale:
                self._settle(found, step)  # the training has diverged
            elif found.code in ("vanishing", "exploding"):
                _suspect(self._scale, found.code, found, step, from_start=self._passes == 1)
            else:
                self._settle(found, step)

    def no_graph(
        self, facts: Trace, findings: list[Finding], step: int, switched_off: Stack | None
    ) -> None:
        for found in nograph.causes(facts, findings, self._healthy, switched_off):
            self._settle(found, step)
        self._missing.clear()

    def _add_zeros(self, facts: Trace, found: Finding, step: int) -> None:
        fitted = facts.loss is not None and abs(facts.loss) < 1e-6  # it has nothing left to give
        for name in found.subjects:
            # Only a traced pass tells a fault from a zero that passes by itself.
            if (facts.nodes or name in self._zero) and not (fitted and name in self._healthy):
                _suspect(self._zero, name, found, step, from_start=name not in self._healthy)

    def _settle(self, found: Finding, step: int) -> None:
        key = identity(found)
        if first := self._settled.get(key):
            self._settled[key] = about(first, list(dict.fromkeys(first.subjects + found.subjects)))
        elif len(self._settled) < MOST:
            self._settled[key] = replace(found, step=step)

    def findings(self, loop: Loop, final: bool) -> list[Finding]:
        careers = {career.name: career for career in loop.careers}
        settled = [*self._settled.values(), *filter(None, [self.overflows.fault(final)])]
        result = [kept for found in settled if (kept := _still_holds(found, careers))]
        explained = {
            name for found in result if found.severity != "info" for name in found.subjects
        }

        starved = [careers[name] for name in self._missing.keys() & careers.keys()]
        if any(career.optimizers and not career.reached for career in starved):
            loop = replace(loop, wasted=[])  # a pass that is cut off from its aim is of no use
        for found in loop_rules.check(loop):
            if not (
                found.code in SYMPTOMS and found.subjects and explained.issuperset(found.subjects)
            ):
                result.append(found)

        # Until the end, an idle model may yet turn out to be the wrong one.
        wrong_model = not final or any(
            f.code == "not-in-optimizer" and f.severity == "error" for f in result
        )
        missing = {
            name: suspect
            for name, suspect in self._missing.items()
            if name in careers and _expected(careers[name], suspect.finding, loop, wrong_model)
        }
        by_chance = _skipped_by_chance(missing, loop) if self._passes < SHORT_RUN else set()
        # A crash leaves a zero gradient no time to pass by itself.
        for suspects, least in ((missing, 1), (self._zero, 1 if loop.finished else 2)):
            ripe = {
                n: s for n, s in suspects.items() if n not in explained and s.is_ripe(final, least)
            }
            result += _regrouped(ripe, by_chance)
        if final:
            result += [
                replace(s.finding, step=s.since)
                for s in self._scale.values()
                if s.is_ripe(final, 1)
            ]
        codes = {found.code for found in result}
        return [found for found in result if CAUSED_BY.get(found.code) not in codes]


def _suspect(
    table: dict[str, _Suspect], key: str, found: Finding, step: int, from_start: bool
) -> None:
    if (suspect := table.get(key)) is None:
        table[key] = _Suspect(found, step, from_start=from_start)
        return
    suspect.passes += 1
    if found.location or not suspect.finding.location:
        suspect.finding = found


def _still_holds(found: Finding, careers: dict[str, Career]) -> Finding | None:
    """Not for what has since been unfrozen, or is trained though `parameters()` misses it."""
    if found.code not in ("frozen", "unregistered") or not found.subjects:
        return found
    known = [careers[name] for name in found.subjects if name in careers]
    if found.code == "frozen":
        names = [c.name for c in known if found.severity == "error" or not c.reached]
    else:
        names = [c.name for c in known if not (c.moved or c.optimizers)]
    return about(found, names) if names else None


def _expected(career: Career, found: Finding, loop: Loop, wrong_model: bool) -> bool:
    """Whether the script means this parameter to get a gradient, which it never has."""
    if career.reached or career.data:
        return False
    model_is_used = any(other.reached for other in loop.careers if other.model == career.model)
    if not any(optimizer.steps for optimizer in loop.optimizers) and not career.optimizers:
        return not loop.optimizers and (
            found.code in CUTS or (career.model is not None and model_is_used)
        )
    if found.code == "unused" and not model_is_used and wrong_model:
        return False  # the optimizer holds another model than the one that runs
    return any(optimizer.steps for optimizer in career.optimizers) or (
        bool(career.optimizers) and model_is_used
    )


def _skipped_by_chance(suspects: dict[str, _Suspect], loop: Loop) -> set[str]:
    """Unused layers whose numbered siblings come and go, like experts or dropped layers."""

    def family(name: str) -> str:
        return re.sub(r"\d+", "#", name)

    fickle = {family(c.name) for c in loop.careers if c.reached and c.name in loop.gradientless}
    return {
        name
        for name, suspect in suspects.items()
        if suspect.finding.code == "unused" and family(name) in fickle
    }


def _regrouped(suspects: dict[str, _Suspect], by_chance: set[str]) -> list[Finding]:
    groups = defaultdict(list)
    for name, suspect in suspects.items():
        groups[identity(suspect.finding), name in by_chance].append(name)
    result = []
    for (_, chance), names in groups.items():
        found = about(suspects[names[0]].finding, names)
        found = replace(found, step=min(suspects[name].since for name in names))
        if chance:
            note = "its siblings are skipped in some steps, and this run was too short to tell"
            message = say(names, "gets", "get") + " no gradient in this run"
            found = replace(found, severity="info", message=message, notes=[note], help="")
        result.append(found)
    return result
