"""From a cause to a finding. The sentences are in reasons.yaml."""

from __future__ import annotations

import re
import string
from functools import cache
from pathlib import Path
from typing import Any

from gradcli.diagnose.cause import Cause, Op
from gradcli.errors import count, listing, shape_text
from gradcli.facts.stacks import location, site
from gradcli.facts.trace import TensorSummary
from gradcli.report.catalogue import catalogue, read_table
from gradcli.report.model import Finding
from gradcli.report.names import describe


@cache
def sentences() -> dict[str, Any]:
    return read_table(Path(__file__).with_name("reasons.yaml"))


def op_text(op: str) -> str:
    return sentences()["ops"].get(op) or f"`{op.strip('_') if op.startswith('__') else op}`"


class _Formatter(string.Formatter):
    """A formatter that knows ops, shapes, lists of names and counts of parameters."""

    def format_field(self, value: Any, format_spec: str) -> str:
        match value, format_spec:
            case Op(name, module), _:
                return op_text(name) + (f" (in {module})" if module and not format_spec else "")
            case TensorSummary(size, _, nans, infs), "":
                return f"{'NaN' if nans else 'Inf'} in {nans or infs:,} of {size:,} elements"
            case _, "module":
                return f"`{value}`" if value else "these parameters"
            case _, "places":
                return ", ".join(list({str(location(stack)): None for stack in value})[:3])
            case _, "numbers":
                return ", ".join("-" if each is None else f"{each:.3g}" for each in value)
            case _, "shape":
                return shape_text(value)
            case _, "list":
                return listing(value)
            case _, "parameters":
                return count(value, "parameter") if isinstance(value, int) else describe(value)
        return format(value, format_spec)


def fill(template: str, **evidence: Any) -> str:
    """`[gets|get]` agrees with the subjects, and `[names?gets|get]` with other evidence."""

    def agree(match: re.Match[str]) -> str:
        return match[2] if len(evidence[match[1] or "subjects"]) == 1 else match[3]

    template = re.sub(r"\[(?:(\w+)\?)?([^]|]*)\|([^]]*)\]", agree, template)
    return _Formatter().vformat(template, (), evidence)


def word(cause: Cause) -> Finding:
    """Each reason adds its notes. The last one with a headline or help decides that."""
    evidence = {"subjects": cause.subjects, **cause.evidence}
    found = Finding(cause.code, cause.severity, "", list(cause.subjects), location(cause.stack))
    found.step, found.last_step, found.samples = cause.step, cause.last_step, list(cause.samples)
    headline, help = sentences()["headlines"].get(cause.code), catalogue()[cause.code].help
    for reason in cause.reasons:
        group, name = reason.split(".")
        entry = sentences()[group][name]
        headline = entry.get("says", headline)
        notes = entry.get("note", [])
        found.notes += [fill(n, **evidence) for n in ([notes] if isinstance(notes, str) else notes)]
        advice = entry.get("help")
        advice = advice.get(evidence["op"].name) if isinstance(advice, dict) else advice
        help = help if advice is None else fill(advice, **evidence)
        for key, label in entry.get("also", {}).items():
            if site(evidence[key]) != site(cause.stack):
                found.related += filter(None, [location(evidence[key], label)])
    caller = location(tuple(frame for frame in cause.stack if not frame.library))
    if caller and cause.stack[0].library:
        found.caller = caller
    found.allowed = str(cause.evidence["allowance"]) if "run.allowed" in cause.reasons else ""
    found.message, found.help = fill(headline, **evidence), help
    return found
