"""Facts to findings: pure functions, a file per family."""

from __future__ import annotations

from gradcli.diagnose.passes import (
    backward,
    broadcast,
    custom,
    missing,
    nonfinite,
    registration,
    scale,
    zeros,
)
from gradcli.diagnose.passes.flow import Flow
from gradcli.facts.trace import Trace
from gradcli.report.model import Finding

CHECKS = (
    custom.check,
    registration.check,
    missing.check,
    nonfinite.check,
    zeros.check,
    broadcast.check,
    scale.check,
)
SYMPTOMS = ("no-gradient", "zero-gradient", "vanishing", "exploding")
"""What a wrong backward can look like."""


def diagnose(facts: Trace) -> list[Finding]:
    flow = Flow(facts)
    if facts.failure:  # the gradients are incomplete
        misplaced = [found for found in registration.check(flow) if found.severity == "error"]
        crash = backward.explain(flow, facts.failure)
        if crash.code == "graph-reused" and any(found.code == "non-leaf" for found in misplaced):
            return misplaced
        # A parameter that the graph does not lead to would have had no gradient in any case.
        cut_off = [
            p for p in facts.with_status("none") if p.value not in flow.reached and not p.hidden
        ]
        return [
            crash,
            *misplaced,
            *(f for f in missing.explain(flow, cut_off) if f.severity == "error"),
        ]
    findings = [found for check in CHECKS for found in check(flow)]
    explained = {
        subject
        for found in findings
        if found.code == "wrong-backward" and found.severity == "error"
        for subject in found.subjects
    }
    return [f for f in findings if f.code not in SYMPTOMS or not explained.issuperset(f.subjects)]


def needs_probes(facts: Trace) -> bool:
    """Whether a second, probed pass would have anything to explain."""
    return bool(facts.failure or nonfinite.present(facts) or facts.with_status("zero"))
