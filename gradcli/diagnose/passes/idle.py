"""Why the forward pass may have left a layer out: an input that was not given, or this batch."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from gradcli.diagnose.cause import Cause
from gradcli.diagnose.passes.flow import Flow
from gradcli.diagnose.passes.statements import enclosing
from gradcli.facts.stacks import Stack
from gradcli.facts.trace import Parameter


def with_circumstance(flow: Flow, found: Cause, parameter: Parameter, home: str) -> Cause:
    """`home` is the outermost module above the parameter of which nothing ran."""
    trace = flow.trace
    severity = "info" if trace.inputs_chosen else found.severity
    if _has_a_busy_sibling(flow, home) and any(map(flow.has_history, trace.escapes)):
        return found.plus("missing.not-routed", severity)
    attribute = next((part for part in reversed(home.split(".")) if not part.isdigit()), "")
    guards = {name for _, stack in parameter.homes for name in _guards(stack, attribute)}
    if left_out := [name for name in trace.left_out if name in guards]:
        return found.plus("missing.left-out", severity, inputs=left_out, first=left_out[0])
    if guards and trace.inputs_chosen:
        return found.plus("missing.not-chosen", severity, inputs=sorted(guards))
    return found


def _has_a_busy_sibling(flow: Flow, home: str) -> bool:
    """One of a list of like modules, of which another has run."""
    stem = re.fullmatch(r"(.*?)\d+", home)
    pattern = stem and re.compile(re.escape(stem[1]) + r"\d+\.")
    return any(pattern and pattern.match(p.name) for p in flow.trace.with_status("ok"))


def _guards(assigned: Stack, attribute: str) -> Iterator[str]:
    """The arguments that decide, in the class around a line, whether it uses this attribute."""
    classes = [
        node
        for frame in assigned[:1]
        for node in enclosing(frame)
        if isinstance(node, ast.ClassDef)
    ]
    for method in classes[-1].body if classes else ():
        if isinstance(method, ast.FunctionDef) and method.name != "__init__":
            arguments = {each.arg for each in ast.walk(method.args) if isinstance(each, ast.arg)}
            tested = {name for test in _tests(method.body, attribute) for name in _names(test)}
            for node in reversed([n for n in ast.walk(method) if isinstance(n, ast.Assign)]):
                if any(not tested.isdisjoint(_names(target)) for target in node.targets):
                    tested |= (
                        set(_names(node.value))
                        if isinstance(node.value, ast.Compare | ast.BoolOp)
                        else set()
                    )
            yield from (tested & arguments) - {"self"}


def _tests(body: list[ast.stmt], attribute: str) -> Iterator[ast.expr]:
    """Those around a use of the attribute, and those before it that may return."""
    exits: list[ast.expr] = []
    for statement in body:
        branches = [n for n in ast.walk(statement) if isinstance(n, ast.If | ast.IfExp)]
        if _uses(statement, attribute):
            yield from exits
            yield from (branch.test for branch in branches if _uses(branch, attribute))
        exits += [b.test for b in branches if any(isinstance(n, ast.Return) for n in ast.walk(b))]


def _uses(node: ast.AST, attribute: str) -> bool:
    return any(
        isinstance(each, ast.Attribute) and each.attr == attribute for each in ast.walk(node)
    )


def _names(node: ast.AST) -> Iterator[str]:
    return (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
