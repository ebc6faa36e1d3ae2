"""Why a trainable parameter got no gradient."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

from gradcli.diagnose.passes.cut_causes import cut_help, cut_note
from gradcli.diagnose.passes.flow import Flow, reach
from gradcli.diagnose.source import enclosing, found_at, location, op_text, site
from gradcli.facts.trace import Parameter, Stack, Value
from gradcli.report.model import Finding
from gradcli.report.names import common_module, parent, say

CUTS = ("detached", "no-grad", "non-differentiable")
CODES = (*CUTS, "unused", "dead-end", "no-gradient")


def check(flow: Flow) -> Iterator[Finding]:
    return explain(flow, flow.facts.with_status("none"))


def explain(flow: Flow, missing: list[Parameter]) -> Iterator[Finding]:
    facts = flow.facts
    if not missing:
        return
    lacking = set(missing)
    alive = {
        home
        for parameter in facts.parameters
        if parameter not in lacking or (parameter.value and _is_read(flow, parameter.value))
        for name in (parameter.name, *parameter.row.aliases)
        for home in _modules_above(name)
    }
    groups: dict[Hashable, tuple[str, Value | Stack | None, list[Parameter]]] = {}
    for parameter in missing:
        kind, clue = _cause(flow, parameter, alive)
        if isinstance(clue, Value):
            key: Hashable = (kind, clue.cut, site(_place(clue)), facts.outputs.get(clue))
        else:  # unused layers whose lines are not known go by their module
            key = (kind, site(clue or ()) or (parent(parameter.name) if kind == "unused" else None))
        groups.setdefault(key, (kind, clue, []))[2].append(parameter)
    for kind, clue, parameters in groups.values():
        found = EXPLAIN[kind](flow, parameters, clue)
        found.subjects = [parameter.name for parameter in parameters]
        if not any(root.live for root in facts.roots):
            found.notes.append("the loss has no graph at all, so `backward()` cannot run")
        yield found


def _modules_above(name: str) -> Iterator[str]:
    while name:
        name = parent(name)
        yield name


def _is_read(flow: Flow, value: Value) -> bool:
    return value in flow.cut_for or flow.dropped(value) is not None


def _cause(flow: Flow, parameter: Parameter, alive: set[str]) -> tuple[str, Value | Stack | None]:
    value = parameter.value
    if parameter.name in flow.facts.lucky:
        return "lucky", None
    if value and (cut := flow.cut_for.get(value)):
        return "cut", cut
    if value and value in flow.cut_for:
        if value.frozen_at:
            return "refrozen", value.frozen_at
        call = _closed_over_by(flow, value)
        return ("cut", replace(call, cut="no-grad")) if call else ("unknown", None)
    if value and (end := flow.dropped(value)):
        return "dead-end", end
    if parameter.hidden:
        return "unknown", None
    return "unused", next((stack for path, stack in parameter.homes if path not in alive), ())


def _closed_over_by(flow: Flow, value: Value) -> Value | None:
    """The custom function that is a value's only way to the loss, and does not take it in."""
    onward = reach([value], lambda v: () if v.opaque else flow.toward_loss(v))
    calls = [v for v in onward if v.opaque]
    arguments = (source for call in calls for source in call.sources if source is not call.inner)
    given = any(v in onward and not v.opaque for v in (*arguments, *flow.facts.roots))
    return None if given else next(iter(calls), None)


def _place(value: Value) -> Stack:
    """Where to point for a cut: the op, or the block or decorator that switched gradients off."""
    if not value.block:
        return value.stack
    depth = len(value.block)
    if len(value.stack) > depth and value.stack[-depth:] == value.block:
        called = value.stack[-depth - 1]
        for decorator in getattr(enclosing(called)[-1], "decorator_list", ()):
            if any(word in ast.unparse(decorator) for word in ("grad", "inference")):
                return (called._replace(line=decorator.lineno), *value.block)
    return value.block


def _headline(parameters: list[Parameter]) -> str:
    return say([parameter.name for parameter in parameters], "gets", "get") + " no gradient"


def _it(flow: Flow, parameters: list[Parameter]) -> str:
    """The module that they make up, if they are all of it."""
    names = {parameter.name for parameter in parameters}
    common = common_module(list(names))
    inside = (p for p in flow.facts.parameters if p.name.startswith(f"{common}."))
    whole = common and all(p.name in names or p.row.status == "frozen" for p in inside)
    return f"`{common}`" if whole else "these parameters"


def _cut(flow: Flow, parameters: list[Parameter], cut: Value) -> Finding:
    it, place = _it(flow, parameters), _place(cut)
    assert cut.cut
    also = {"computed with gradients off": cut.stack}
    found = found_at(place, cut.cut, _headline(parameters), also, notes=[cut_note(cut, it)])
    cuts = flow.first_cuts(parameter.value for parameter in parameters if parameter.value)
    others = {str(location(_place(c))): None for c in cuts if site(_place(c)) != site(place)}
    if others:
        found.notes.append(
            f"its other paths to the loss are cut too, at {', '.join(list(others)[:3])}"
        )
    elif cuts and cut.cut != "no-grad":
        found.notes.append(f"every path from {it} to the loss passes through this line")
    found.help = cut_help(flow, cut, it) or found.help
    return found


def _dead_end(flow: Flow, parameters: list[Parameter], end: Value) -> Finding:
    found = found_at(end.stack, "dead-end", _headline(parameters))
    if output := flow.facts.outputs.get(end):
        found.notes.insert(0, f"this value is returned as `{output}`, which the loss does not read")
        found.help = f"add `{output}` to the loss, or `allow` these parameters if that is meant"
    else:
        found.notes.insert(
            0, f"the result of {op_text(end.op)} on this line never reaches the loss"
        )
    return found


def _unused(flow: Flow, parameters: list[Parameter], assigned: Stack) -> Finding:
    # Prefer the line that built the layer to a later one that only collects it.
    built = {
        next((f for f in p.value.stack if assigned and f[::2] == assigned[0][::2]), None)
        for p in parameters
        if p.value and p.value.op == "Parameter"
    }
    if len(built) == 1 and (frame := built.pop()):
        assigned = (frame, *assigned[1:])
    note = f"the forward pass computes nothing from {_it(flow, parameters)}"
    note += ", created here" if assigned else ""
    return found_at(assigned, "unused", _headline(parameters), notes=[note])


def _lucky(flow: Flow, parameters: list[Parameter], _: None) -> Finding:
    notes = [
        "a branch was skipped at random, and got its gradient on a retry",
        "DDP waits for every gradient, so it must be told that some are skipped by design",
    ]
    message = _headline(parameters) + " in this pass"
    return found_at((), "unused", message, severity="info", notes=notes, help="")


def _refrozen(flow: Flow, parameters: list[Parameter], frozen_at: Stack) -> Finding:
    return found_at(
        frozen_at,
        "frozen",
        _headline(parameters),
        severity="error",
        notes=[f"`requires_grad` was off while the forward pass read {_it(flow, parameters)}"],
        help="leave `requires_grad` on until after `backward()`",
    )


def _unknown(flow: Flow, parameters: list[Parameter], _: None) -> Finding:
    starts = [parameter.value for parameter in parameters if parameter.value]
    onward = reach(starts, flow.toward_loss)
    unseen = next((v for v in onward if v.opaque or v.op == "autograd.grad"), None)
    notes = ["the trace does not show why"]
    if unseen is None:
        if any(parameter.hidden for parameter in parameters):
            notes.append("it belongs to a TorchScript module, which cannot be traced")
        return found_at((), "no-gradient", _headline(parameters), notes=notes)
    found = found_at(unseen.stack, "no-gradient", _headline(parameters), notes=notes)
    found.notes.append(f"its way to the loss leads through {op_text(unseen.op)} on this line")
    if unseen.op.endswith(".apply"):
        found.help = "check that function's backward with `--verify`"
    elif unseen.op == "autograd.grad":
        found.help = "a derivative does not depend on a constant term; freeze or remove such a bias"
    return found


EXPLAIN: dict[str, Callable[[Flow, list[Parameter], Any], Finding]] = {
    "cut": _cut,
    "dead-end": _dead_end,
    "unused": _unused,
    "lucky": _lucky,
    "refrozen": _refrozen,
    "unknown": _unknown,
}
