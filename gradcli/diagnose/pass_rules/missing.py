"""Why a trainable parameter got no gradient."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

from gradcli.diagnose.cause import Cause, Op, cause
from gradcli.diagnose.pass_rules.cuts import explain_cut, place_of
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.diagnose.pass_rules.idle import with_circumstance
from gradcli.facts.stacks import Stack, site
from gradcli.facts.trace import (
    Parameter,
    Value,
    reach,
)
from gradcli.report.names import common_module, parent

CUTS = ("detached", "no-grad", "non-differentiable")
CODES = (*CUTS, "unused", "dead-end", "no-gradient")

Explain = Callable[[Flow, list[Parameter], Any], Cause]


def check(flow: Flow) -> Iterator[Cause]:
    return explain(flow, flow.lacking)


def explain(flow: Flow, missing: list[Parameter]) -> Iterator[Cause]:
    if not missing:
        return
    lacking = set(missing)
    alive = {
        home
        for parameter in flow.trace.parameters
        if parameter not in lacking or (parameter.value and _is_read(flow, parameter.value))
        for name in (parameter.name, *parameter.row.aliases)
        for home in _modules_above(name)
    }
    unseen = _ran_out_of_sight(flow)
    groups: dict[Hashable, tuple[Explain, Any, list[Parameter]]] = {}
    for parameter in missing:
        how, clue = _clue(flow, parameter, alive)
        if how is _unused and unseen:
            how, clue = _unknown, unseen
        if isinstance(clue, Value):
            key: Hashable = (how, clue.cut, site(place_of(clue)), flow.trace.outputs.get(clue))
        else:  # unused layers whose lines are not known go by their module
            key = (how, site(clue or ()) or (parent(parameter.name) if how is _unused else None))
        groups.setdefault(key, (how, clue, []))[2].append(parameter)
    for how, clue, parameters in groups.values():
        found = how(flow, parameters, clue).of(parameter.name for parameter in parameters)
        if how is _unused:
            found = with_circumstance(flow, found, parameters[0])
        yield found if flow.trace.has_graph else found.plus("graphless.noted")


def _modules_above(name: str) -> Iterator[str]:
    while name:
        name = parent(name)
        yield name


def _is_read(flow: Flow, value: Value) -> bool:
    return value in flow.cut_for or flow.dropped(value) is not None


def _ran_out_of_sight(flow: Flow) -> Value | None:
    """A tensor that was computed from parameters by ops that the tracer did not see."""

    def unseen(value: Value) -> bool:
        return not value.op and value.requires_grad and not value.leaf

    seen = (
        source
        for value in flow.reached
        if not (unseen(value) or value.opaque)
        for source in value.sources
    )
    for start in (*flow.trace.roots, *seen):
        behind = reach([start], lambda v: v.sources if unseen(v) else ()) if unseen(start) else ()
        leaves = (value for value in behind if value in flow.parameter_of)
        if any(not any(user.op for user in flow.consumers[leaf]) for leaf in leaves):
            return start
    return None


def _clue(flow: Flow, parameter: Parameter, alive: set[str]) -> tuple[Explain, Any]:
    value = parameter.value
    if value and (cut := flow.cut_for.get(value)):
        if cut.cut == "no-grad" and (rerun := flow.trained_out_of_sight):
            detach = _own_detach(flow, value, rerun)
            return (_cut, replace(detach, cut="detached")) if detach else (_unknown, None)
        return _cut, cut
    if value and value in flow.cut_for:
        if value.frozen_at:
            return _refrozen, value.frozen_at
        call = _closed_over_by(flow, value)
        return (_cut, replace(call, cut="no-grad")) if call else (_unknown, None)
    if value and (end := flow.dropped(value)):
        return _dead_end, end
    if parameter.hidden:
        return _unknown, None
    return _unused, next((stack for path, stack in parameter.homes if path not in alive), ())


def _own_detach(flow: Flow, value: Value, trained: list[Value]) -> Value | None:
    """The `detach` that all of a value's paths end at, and that some trained weight gets past.

    A gradient cache runs its model under `no_grad`, and again out of sight during backward.
    """

    def first_detaches(starts: list[Value]) -> list[Value]:
        onward = reach(starts, lambda v: () if v.op == "detach" else flow.toward_loss(v))
        return [each for each in onward if each.op == "detach"]

    own = first_detaches([value])
    is_shared = set(first_detaches(trained)) <= set(own)
    return own[0] if len({site(each.stack) for each in own}) == 1 and not is_shared else None


def _closed_over_by(flow: Flow, value: Value) -> Value | None:
    """The custom function that is a value's only way to the loss, and does not take it in."""
    onward = reach([value], lambda v: () if v.opaque else flow.toward_loss(v))
    calls = [v for v in onward if v.opaque]
    arguments = (source for call in calls for source in call.sources if source is not call.inner)
    given = any(v in onward and not v.opaque for v in (*arguments, *flow.trace.roots))
    return None if given else next(iter(calls), None)


def _it(flow: Flow, parameters: list[Parameter]) -> str:
    """The module that they make up, if they are all of it."""
    names = {parameter.name for parameter in parameters}
    common = common_module(list(names))
    inside = (p for p in flow.trace.parameters if p.name.startswith(f"{common}."))
    whole = common and all(p.name in names or p.row.status == "frozen" for p in inside)
    return common if whole else ""


def _cut(flow: Flow, parameters: list[Parameter], cut: Value) -> Cause:
    starts = [parameter.value for parameter in parameters if parameter.value]
    return explain_cut(flow, cut, starts, _it(flow, parameters))


def _dead_end(flow: Flow, parameters: list[Parameter], end: Value) -> Cause:
    if output := flow.trace.outputs.get(end):
        return cause("dead-end", "missing.output-ignored", at=end.stack, output=output)
    found = cause("dead-end", "missing.dropped", at=end.stack, op=Op(end.op))
    return found.plus("missing.published", "info") if _is_spare_output(flow, end) else found


def _is_spare_output(flow: Flow, end: Value) -> bool:
    """A library computes it, and the loss uses another result of the same call of that library."""

    def library_call(value: Value) -> Stack:
        depth = len(list(takewhile(lambda frame: frame.library, value.stack)))
        return value.stack[depth:] if depth else ()

    call = library_call(end)
    return bool(call) and any(v.in_call and library_call(v) == call for v in flow.reached)


def _unused(flow: Flow, parameters: list[Parameter], assigned: Stack) -> Cause:
    # Prefer the line that built the layer to a later one that only collects it.
    built = {
        next((f for f in p.value.stack if assigned and f[::2] == assigned[0][::2]), None)
        for p in parameters
        if p.value and p.value.op == "Parameter"
    }
    if len(built) == 1 and (frame := built.pop()):
        assigned = (frame, *assigned[1:])
    reason = "missing.unused-here" if assigned else "missing.unused"
    return cause("unused", reason, at=assigned, it=_it(flow, parameters))


def _refrozen(flow: Flow, parameters: list[Parameter], frozen_at: Stack) -> Cause:
    it = _it(flow, parameters)
    return cause("frozen", "missing.refrozen", at=frozen_at, severity="error", it=it)


def _unknown(flow: Flow, parameters: list[Parameter], out_of_sight: Value | None) -> Cause:
    if out_of_sight:
        return cause("no-gradient", "missing.unknown", "missing.out-of-sight")
    starts = [parameter.value for parameter in parameters if parameter.value]
    onward = reach(starts, flow.toward_loss)
    unseen = next((v for v in onward if v.opaque or v.op == "autograd.grad"), None)
    found = cause("no-gradient", "missing.unknown", at=unseen.stack if unseen else ())
    if unseen is None:
        hidden = flow.trace.values and any(parameter.hidden for parameter in parameters)
        return found.plus("missing.hidden") if hidden else found
    found = found.plus("missing.through", op=Op(unseen.op))
    return found.plus("missing.through-function") if unseen.op.endswith(".apply") else found
