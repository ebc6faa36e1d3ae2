"""Why the forward pass may have left a layer out: an input that was not given, or this batch."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from gradcli.diagnose.cause import Cause
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.diagnose.pass_rules.statements import enclosing
from gradcli.facts.stacks import Stack
from gradcli.facts.trace import Parameter
from gradcli.report.names import parent

BY_DESIGN = {
    *("dead-end", "no-grad", "non-differentiable"),
    *("zero.operand", "zero.named-operand", "zero.empty", "zero.padding", "zero.left-out"),
}
"""Codes and reasons."""


def with_circumstance(flow: Flow, found: Cause, parameter: Parameter) -> Cause:
    trace = flow.trace
    busy = [each.name for each in trace.parameters if each.row.grad]
    idle = (path for path, _ in parameter.homes if not any(n.startswith(f"{path}.") for n in busy))
    home = next(idle, "")  # the outermost module above it of which nothing ran
    severity = "info" if trace.inputs_chosen else found.severity
    if _has_a_busy_sibling(flow, home) and any(map(flow.has_history, trace.escapes)):
        return found.plus("missing.not-routed", severity)
    attribute = next((part for part in reversed(home.split(".")) if not part.isdigit()), "")
    guards = {name for _, stack in parameter.homes for name in _guards(stack, attribute)}
    if left_out := [name for name in trace.left_out if name in guards]:
        return found.plus("missing.left-out", severity, inputs=left_out, first=left_out[0])
    if guards and trace.inputs_chosen:
        return found.plus("missing.not-chosen", severity, inputs=sorted(guards))
    if not (guards or trace.inputs) and _is_a_librarys_leftover(found, home, busy):
        return found.plus("missing.published", "info")
    return found


def _is_a_librarys_leftover(found: Cause, home: str, busy: list[str]) -> bool:
    """A library's module has built the layer and runs without it, whatever the script does."""
    holder = parent(home)
    holder_trains = any(name.startswith(f"{holder}.") or not holder for name in busy)
    return bool(found.stack) and found.stack[0].library and holder_trains


def by_design(found: Cause) -> Cause:
    """Of a published model: a backbone computes more than each head reads, and so on."""
    meant = not BY_DESIGN.isdisjoint((found.code, *found.reasons))
    if meant and found.severity != "info" and found.stack and found.stack[0].library:
        return found.plus("missing.published", "info")
    return found


def _has_a_busy_sibling(flow: Flow, home: str) -> bool:
    """One of a list of like modules, of which another has run."""
    stem = re.fullmatch(r"(.*?)\d+", home)
    pattern = stem and re.compile(re.escape(stem[1]) + r"\d+\.")
    return any(pattern and pattern.match(p.name) for p in flow.trace.with_status("ok"))


def _guards(assigned: Stack, attribute: str) -> Iterator[str]:
    """The variables that decide, in the class around a line, whether it uses this attribute."""
    scopes = (node for frame in assigned[:1] for node in enclosing(frame))
    classes = [node for node in scopes if isinstance(node, ast.ClassDef)]
    methods = [n for c in classes[-1:] for n in c.body if isinstance(n, ast.FunctionDef)]
    methods = [method for method in methods if method.name != "__init__"]
    used = {attribute}
    for _ in range(3):  # a method that uses it stands for it
        used |= {each.name for each in methods if each.name != "forward" and _uses(each, used)}
    for method in methods:
        tested = {name for test in _tests(method.body, used) for name in _names(test)}
        for node in reversed([n for n in ast.walk(method) if isinstance(n, ast.Assign)]):
            targets = (name for target in node.targets for name in _names(target))
            if isinstance(node.value, ast.Compare | ast.BoolOp) and not tested.isdisjoint(targets):
                tested.update(_names(node.value))
        given = {each.arg for each in ast.walk(method.args) if isinstance(each, ast.arg)}
        bound = (n for n in ast.walk(method) if isinstance(n, ast.Name))
        given |= {each.id for each in bound if isinstance(each.ctx, ast.Store)}
        yield from (tested & given) - {"self"}


def _tests(body: list[ast.stmt], used: set[str]) -> Iterator[ast.expr]:
    """Those around a use of these attributes, and those before it that may return."""
    exits: list[ast.expr] = []
    for statement in body:
        branches = [n for n in ast.walk(statement) if isinstance(n, ast.If | ast.IfExp)]
        if _uses(statement, used):
            yield from exits
            yield from (branch.test for branch in branches if _uses(branch, used))
        exits += [b.test for b in branches if any(isinstance(n, ast.Return) for n in ast.walk(b))]


def _uses(node: ast.AST, attributes: set[str]) -> bool:
    return any(isinstance(n, ast.Attribute) and n.attr in attributes for n in ast.walk(node))


def _names(node: ast.AST) -> Iterator[str]:
    return (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
