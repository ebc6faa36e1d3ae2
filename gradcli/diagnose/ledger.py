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
from gradcli.diagnose.flow import Flow, reach
from gradcli.diagnose.source import found_at, op_text
from gradcli.facts.loop import Career, Loop
from gradcli.facts.passes import Pass, Stack
from gradcli.report.catalogue import finding
from gradcli.report.findings import about, identity
from gradcli.report.model import Finding
from gradcli.report.names import say

CUTS = ("detached", "no-grad", "non-differentiable")
MISSING = (*CUTS, "unused", "dead-end", "no-gradient")
STREAK = 5  # passes for which a gradient that was healthy must have stayed zero or faded
SKIPS_AT_END = 8  # steps skipped by a GradScaler, from which a run that ends so has a fault
MOST = 200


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
        self.settled: dict[Hashable, Finding] = {}
        self.passes = 0
        self.overflows = 0  # steps in a row
        self._missing: dict[str, _Suspect] = {}
        self._zero: dict[str, _Suspect] = {}
        self._scale: dict[str, _Suspect] = {}
        self._overflow: _Suspect | None = None
        self._last_overflow = -1
        self._healthy: set[str] = set()
        self._spoilt = False

    def settle(self, found: Finding, step: int) -> None:
        key = identity(found)
        if first := self.settled.get(key):
            self.settled[key] = about(first, list(dict.fromkeys(first.subjects + found.subjects)))
        elif len(self.settled) < MOST:
            self.settled[key] = replace(found, step=step)

    def add(self, facts: Pass, findings: list[Finding], step: int, urgent: Collection[str]) -> None:
        """`urgent` names the parameters whose missing gradient is about to crash the script."""
        self.passes += 1
        spoilt, self._spoilt = self._spoilt, any(found.code == "non-finite" for found in findings)
        if spoilt and self._spoilt:  # NaN weights spoil every later pass
            return
        for parameter in facts.with_status("ok"):
            if parameter.row.grad:
                self._healthy.add(parameter.name)
                self._zero.pop(parameter.name, None)
        scale = {}
        for found in findings:
            if facts.failure and found.code in MISSING:
                continue
            if found.code in MISSING and not set(urgent).isdisjoint(found.subjects):
                self.settle(found, step)
            elif found.code in MISSING:
                self._suspect(self._missing, found, found.subjects, step)
            elif found.code == "zero-gradient":
                # A loss that has reached its floor has no gradient left to give.
                fitted = facts.loss is not None and abs(facts.loss) < 1e-6
                names = [name for name in found.subjects if not (fitted and name in self._healthy)]
                names = [name for name in names if facts.nodes or name in self._zero]
                self._suspect(self._zero, found, names, step)
            elif found.code == "exploding" and self.passes > 1 and "exploding" not in self._scale:
                self.settle(found, step)
            elif found.code in ("vanishing", "exploding"):
                self._suspect(self._scale, found, [found.code], step)
                scale[found.code] = self._scale[found.code]
            else:
                self.settle(found, step)
        if not self._spoilt and not facts.failure:
            self._scale = scale

    def _suspect(
        self, table: dict[str, _Suspect], found: Finding, keys: list[str], step: int
    ) -> None:
        for key in keys:
            if suspect := table.get(key):
                suspect.passes += 1
                if found.location or not suspect.finding.location:
                    suspect.finding = found
            else:
                fresh = self.passes == 1 if table is self._scale else key not in self._healthy
                table[key] = _Suspect(found, step, from_start=fresh)

    def overflowed(self, found: Finding, step: int, scale: float, loss_is_finite: bool) -> None:
        """A GradScaler overflows now and then by design, and answers by halving its scale."""
        self.overflows += step != self._last_overflow
        self._last_overflow = step
        self._overflow = self._overflow or _Suspect(found, step)
        if found.location:
            self._overflow.finding = found
        if scale < 1 or (not loss_is_finite and self.overflows >= 3):
            self._overflow_persists()

    def stayed_finite(self, step: int) -> None:
        if step != self._last_overflow:
            self.overflows, self._overflow = 0, None
        self._spoilt = False

    def _overflow_persists(self) -> None:
        if self._overflow and not any(
            found.code == "non-finite" for found in self.settled.values()
        ):
            found = self._overflow.finding
            note = f"the GradScaler skipped {self.overflows} steps in a row, to no avail"
            self.settle(replace(found, notes=[*found.notes, note]), self._overflow.since)

    def no_graph(
        self, facts: Pass, findings: list[Finding], step: int, switched_off: Stack | None
    ) -> None:
        """The loss had no graph. `switched_off` is set if gradients are still off."""
        causes = [
            f for f in findings if f.code in CUTS or (f.code == "frozen" and f.severity == "error")
        ]
        flow, message = Flow(facts), "the loss has no graph, so `backward()` cannot run"
        cut = next((value for value in reach(facts.roots, flow.sources) if value.cut), None)
        if not causes and cut and cut.cut:
            causes = [
                found_at(
                    cut.block or cut.stack,
                    cut.cut,
                    message,
                    notes=[f"its history ends at {op_text(cut.op)}"],
                )
            ]
        if not causes and switched_off is not None:
            names = [parameter.name for parameter in facts.with_status("none")]
            causes = [
                found_at(
                    switched_off,
                    "no-grad",
                    message,
                    subjects=names,
                    notes=["gradients are still switched off"],
                )
            ]
        for found in (
            causes
            or [f for f in findings if f.code in MISSING]
            or [finding("no-gradient", message)]
        ):
            self.settle(found, step)
        self._missing.clear()

    def findings(self, loop: Loop, final: bool) -> list[Finding]:
        if final and self.overflows >= SKIPS_AT_END:
            self._overflow_persists()
        careers = {career.name: career for career in loop.careers}
        settled = [
            kept for found in self.settled.values() if (kept := _still_holds(found, careers))
        ]
        if any(found.code == "non-finite" for found in settled):
            settled = [found for found in settled if found.code != "exploding"]
        explained = {
            name for found in settled if found.severity != "info" for name in found.subjects
        }
        result = list(settled)
        if any(
            careers[name].optimizers and not careers[name].reached
            for name in self._missing.keys() & careers
        ):
            loop = replace(loop, wasted=[])  # a pass that is cut off from its aim is of no use
        for found in loop_rules.check(loop):
            symptom = found.code in ("not-in-optimizer", "unregistered", "no-update", "non-leaf")
            if not (symptom and found.subjects and explained.issuperset(found.subjects)):
                result.append(found)
        if any(found.code == "non-leaf" for found in result):
            result = [found for found in result if found.code != "graph-reused"]

        wrong_model = any(
            found.code == "not-in-optimizer" and found.severity == "error" for found in result
        )
        suspects = {
            name: suspect
            for name, suspect in self._missing.items()
            if name in careers and _expected(careers[name], suspect.finding, loop, wrong_model)
        }
        by_chance = _skipped_by_chance(suspects, loop) if self.passes < 50 else set()
        for table in (suspects, self._zero):
            # A crash leaves a zero gradient no time to pass by itself.
            least = 1 if loop.finished or table is suspects else 2
            ripe = {
                n: s for n, s in table.items() if n not in explained and s.is_ripe(final, least)
            }
            result += _regrouped(ripe, by_chance)
        diverged = any(found.code == "non-finite" for found in result)
        for code, suspect in self._scale.items():
            if final and suspect.is_ripe(final, 1) and not (diverged and code == "exploding"):
                result.append(replace(suspect.finding, step=suspect.since))
        return result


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
