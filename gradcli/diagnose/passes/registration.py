"""Tensors that look like parameters and are not trained as such."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gradcli.diagnose.passes.flow import Flow, reach
from gradcli.diagnose.source import found_at, op_text, site
from gradcli.errors import count
from gradcli.facts.trace import Stack, Stray, Value
from gradcli.report.model import Finding
from gradcli.report.names import say


def check(flow: Flow) -> Iterator[Finding]:
    yield from _frozen(flow)
    yield from _held(flow)
    yield from _unheld(flow)


def _frozen(flow: Flow) -> Iterator[Finding]:
    facts = flow.facts
    frozen = facts.with_status("frozen")
    nothing_trains = len(frozen) == len(facts.parameters) and not facts.strays
    nothing_trains &= not any(value.live for value in facts.inputs)
    groups: dict[Any, tuple[Stack, list[str]]] = {}
    for parameter in frozen:
        value = parameter.value
        made = value.stack if value and value.op == "Parameter" else ()
        stack = value.frozen_at if value and value.frozen_at is not None else made
        groups.setdefault(site(stack), (stack, []))[1].append(parameter.name)
    for stack, names in groups.values():
        found = found_at(stack, "frozen", say(names, "is", "are") + " frozen", subjects=names)
        if nothing_trains:
            found.severity = "error"
            found.notes.insert(0, "no parameter is left to train")
            found.help = "set `requires_grad=True` on the parameters that should train"
            if tied := next((p for p in frozen if p.row.aliases and p.name in names), None):
                found.notes.append(f"`{tied.name}` and `{tied.row.aliases[0]}` are the same tensor")
        yield found


def _held(flow: Flow) -> Iterator[Finding]:
    """What a module holds in plain attributes, and the loss depends on."""
    groups: dict[Any, list[Stray]] = defaultdict(list)
    for stray in flow.facts.strays:
        if stray.value in flow.reached and _should_train(flow, stray):
            stack = stray.value.stack if stray.kind == "computed" else stray.assigned
            groups[stray.kind, site(stack) or stray.holder].append(stray)
    for strays in groups.values():
        first, names = strays[0], [stray.name for stray in strays]
        if first.kind == "computed":
            made = first.value.stack if first.value.op else first.assigned
            note = (
                f"it is the result of {op_text(first.value.op)}, computed once, "
                "so it keeps no `.grad` and no optimizer can update it"
            )
            message = (
                say(names, "is a computed tensor", "are computed tensors") + ", not a parameter"
            )
            yield found_at(made, "non-leaf", message, subjects=names, notes=[note])
            continue
        message = say(names, "is", "are") + " missing from `model.parameters()`"
        if flow.facts.made(first.value):
            note = f"`{first.holder}` is created in the forward pass, after any optimizer was"
            help = (
                "create it in `__init__`; a lazy module such as `nn.LazyLinear` finds its own size"
            )
        elif first.kind == "tensor":
            note = f"`{first.holder}` requires a gradient, but is not an `nn.Parameter`"
            help = "wrap it in `nn.Parameter`, or in `nn.ParameterList` for several"
        elif first.holder_type == "Parameter":  # only `register_buffer` leaves one unregistered
            note = f"`{first.holder}` is registered as a buffer, which no optimizer is given"
            help = "assign it as an attribute, or use `register_parameter`"
        else:
            note = (
                f"`{first.holder}` is a plain {first.holder_type}, which modules do not look into"
            )
            help = "use `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`"
        also = {"created here": _outside(first.value.stack, first.assigned)}
        yield found_at(
            first.assigned, "unregistered", message, also, subjects=names, notes=[note], help=help
        )


def _outside(made: Stack, assigned: Stack) -> Stack:
    """The part of a creation stack at the level of the assignment."""
    return made[-len(assigned) :] if assigned and len(made) >= len(assigned) else ()


def _should_train(flow: Flow, stray: Stray) -> bool:
    value = stray.value
    if value in flow.facts.inputs or _copies_a_result(flow, value):
        return False
    if stray.kind == "layer":
        return True
    if flow.facts.made(value):
        return False  # state that the forward pass has left behind
    if stray.kind == "computed":  # a view of a real parameter trains with it
        leaves = [source for source in flow.differentiated([value]) if source.leaf]
        return not any(leaf in flow.parameter_of for leaf in leaves)
    # The points that a physics loss differentiates at require a gradient, and are not learnt.
    return all(user.op != "autograd.grad" for user in flow.consumers[value])


def _copies_a_result(flow: Flow, value: Value) -> bool:
    """A parameter wrapped around a traced result is a cut, and is reported as one."""
    if not value.parameter or not flow.facts.made(value):
        return False
    return any(source.leaf and source is not value for source in reach([value], flow.sources))


def _unheld(flow: Flow) -> Iterator[Finding]:
    """Layers that the model's forward uses and no module holds: globals and temporaries."""
    facts = flow.facts
    known = {*flow.parameter_of, *facts.inputs, *(stray.value for stray in facts.strays)}
    groups: dict[Any, list[Value]] = defaultdict(list)
    for value in facts.values:
        for source in value.sources if value.time <= facts.forward_end and value.live else ():
            if source.parameter and source.live and source not in known:
                known.add(source)
                if source in flow.reached and not _copies_a_result(flow, source):
                    groups[site(source.stack)].append(source)
    for values in groups.values():
        fresh = facts.made(values[0])
        note = (
            "this layer is built anew, with new random weights, in every forward pass"
            if fresh
            else "the forward pass uses this layer, and no module holds it"
        )
        message = f"`model.parameters()` misses {count(len(values), 'parameter')} that forward uses"
        help = "create it in `__init__`, as an attribute of the model"
        yield found_at(values[0].stack, "unregistered", message, notes=[note], help=help)
