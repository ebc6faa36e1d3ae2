"""Why a script's loss had no graph when it called backward."""

from __future__ import annotations

from dataclasses import replace

from gradcli.diagnose.passes.flow import Flow, reach
from gradcli.diagnose.passes.missing import CODES, CUTS
from gradcli.diagnose.source import found_at, op_text
from gradcli.facts.trace import Stack, Trace
from gradcli.report.model import Finding

MESSAGE = "the loss has no graph, so `backward()` cannot run"


def causes(
    facts: Trace, findings: list[Finding], trained: set[str], switched_off: Stack | None
) -> list[Finding]:
    """`trained` have had gradients before. `switched_off` is set if gradients are still off."""
    flow = Flow(facts)
    cuts = [found for found in findings if found.code in CUTS]
    in_reach = {
        p.name for value, p in flow.parameter_of.items() if flow.cut_for.get(value, value) is None
    }
    frozen = [
        replace(found, severity="error", help=found.help or "unfreeze them before this backward")
        for found in findings
        if found.code == "frozen"
        and (found.severity == "error" or trained & in_reach & set(found.subjects))
    ]
    # In a GAN, one network is cut off on purpose. It is no suspect if it trains elsewhere.
    if frozen and all(trained.issuperset(cut.subjects) for cut in cuts) and switched_off is None:
        return frozen
    if cuts:
        return cuts
    nearest = next((value for value in reach(facts.roots, flow.sources) if value.cut), None)
    if nearest and nearest.cut:
        notes = [f"its history ends at {op_text(nearest.op)}"]
        return [found_at(nearest.block or nearest.stack, nearest.cut, MESSAGE, notes=notes)]
    if switched_off is not None:
        names = [parameter.name for parameter in facts.with_status("none")]
        notes = ["gradients are still switched off"]
        return [found_at(switched_off, "no-grad", MESSAGE, subjects=names, notes=notes)]
    return [f for f in findings if f.code in CODES] or [found_at((), "no-gradient", MESSAGE)]
