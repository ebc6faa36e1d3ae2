"""Which kind of cut parts some values from the loss, and where to point for it."""

from __future__ import annotations

import ast
import re

from gradcli.diagnose.cause import Cause, Op, cause
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.diagnose.pass_rules.statements import enclosing
from gradcli.facts import ops
from gradcli.facts.stacks import Stack, site
from gradcli.facts.trace import Value, reach

PLAIN = {
    "detached": "cut.detached",
    "no-grad": "cut.no-grad",
    "non-differentiable": "cut.non-differentiable",
}


def place_of(value: Value) -> Stack:
    """The op, or the block or decorator that switched gradients off."""
    if not value.block:
        return value.stack
    depth = len(value.block)
    if len(value.stack) > depth and value.stack[-depth:] == value.block:
        for called in reversed(value.stack[:-depth]):  # past the wrappers of other decorators
            for decorator in getattr(enclosing(called)[-1], "decorator_list", ()):
                if re.search("no_?grad|inference|grad_enabled", ast.unparse(decorator)):
                    return (called._replace(line=decorator.lineno), *value.block)
    return value.block


def explain_cut(flow: Flow, cut: Value, starts: list[Value], it: str, code: str = "") -> Cause:
    """`it` is the module that the `starts` make up, if they do."""
    assert cut.cut
    place, op = place_of(cut), Op(cut.called or cut.op)
    found = cause(code or cut.cut, _kind(cut), at=place, op=op, it=it, computed=cut.stack)
    places = [place_of(each) for each in flow.first_cuts(starts)]
    if others := [other for other in places if site(other) != site(place)]:
        found = found.plus("cut.other-paths", others=others)
    elif places and cut.cut != "no-grad":
        found = found.plus("cut.only-path")

    later = {
        user.op for user in reach([cut], lambda v: [] if v.requires_grad else flow.consumers[v][:2])
    }
    if cut.cut == "detached" and later & {"numpy", "__array__"}:
        return found.plus("cut.numpy")
    added_back = any(user.op == "add" for user in flow.consumers[cut])
    if cut.op == "detach" and cut.sources[0].op == "sub" and added_back:
        kept = {s for user in flow.consumers[cut] for s in user.sources if s.requires_grad}
        is_right = cut.sources[0].sources[-1] in kept
        return found.plus("cut.passed-over" if is_right else "cut.straight-through")
    return found


def _kind(cut: Value) -> str:
    if cut.op == "checkpoint":
        return "cut.checkpoint"
    if cut.opaque and cut.cut == "no-grad":
        return "cut.closed-over"
    if cut.cut == "non-differentiable" and cut.kind in ops.WITH_INDICES:
        return "cut.indices"
    if cut.cut == "non-differentiable" and cut.kind in ops.CASTS:
        return "cut.integers"
    return PLAIN[cut.cut or ""]
