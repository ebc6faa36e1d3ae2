"""Custom backward functions that disagree with finite differences."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from gradcli.diagnose.passes.flow import Flow
from gradcli.diagnose.source import found_at
from gradcli.facts.trace import Disagreement, Stack
from gradcli.report.model import Finding


def check(flow: Flow) -> Iterator[Finding]:
    groups: dict[Stack, list[Disagreement]] = defaultdict(list)
    for disagreement in flow.facts.disagreements:
        groups[disagreement.backward].append(disagreement)
    for stack, group in groups.items():
        wrong = [each for each in group if not each.intent]
        upstream = flow.differentiated(each.source for each in wrong or group if each.source)
        names = [
            parameter.name for value, parameter in flow.parameter_of.items() if value in upstream
        ]
        message = f"the backward of `{group[0].function}` is not the derivative of its forward"
        found = found_at(stack, "wrong-backward", message, subjects=names)
        if wrong:
            found.notes[:0] = {each.argument: _evidence(each) for each in wrong}.values()
        else:
            found.severity, found.help = "info", ""
            found.notes.insert(
                0, f"it looks like a {group[0].intent} backward, which differs on purpose"
            )
        yield found


def _evidence(each: Disagreement) -> str:
    claimed = "None" if each.analytic is None else f"{each.analytic:.4g}"
    return (
        f"for `{each.argument}`, along a random direction, backward gives {claimed} "
        f"and finite differences give {each.numeric:.4g}"
    )
