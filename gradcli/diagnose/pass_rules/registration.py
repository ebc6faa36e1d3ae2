"""Tensors that look like parameters and are not trained as such."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gradcli.diagnose.cause import Cause, Op, cause
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.diagnose.pass_rules.roles import is_data
from gradcli.facts.stacks import Stack, site
from gradcli.facts.trace import (
    UnregisteredTensor,
    Value,
    differentiated,
    reach,
)


def check(flow: Flow) -> Iterator[Cause]:
    yield from _frozen(flow)
    yield from _held(flow)
    yield from _unheld(flow)


def _frozen(flow: Flow) -> Iterator[Cause]:
    groups: dict[Any, tuple[Stack, list[str]]] = {}
    for parameter in flow.trace.with_status("frozen"):
        value = parameter.value
        made = value.stack if value and value.op == "Parameter" else ()
        stack = value.frozen_at if value and value.frozen_at is not None else made
        groups.setdefault(site(stack), (stack, []))[1].append(parameter.name)
    for stack, names in groups.values():
        yield cause("frozen", "frozen.here", at=stack, of=names)


def _held(flow: Flow) -> Iterator[Cause]:
    """What a module holds in plain attributes, and the loss depends on."""
    groups: dict[Any, list[UnregisteredTensor]] = defaultdict(list)
    for unregistered_tensor in flow.trace.unregistered:
        if unregistered_tensor.value in flow.reached and _should_train(flow, unregistered_tensor):
            stack = (
                unregistered_tensor.value.stack
                if unregistered_tensor.kind == "computed"
                else unregistered_tensor.assigned
            )
            groups[unregistered_tensor.kind, site(stack) or unregistered_tensor.holder].append(
                unregistered_tensor
            )
    for unregistered in groups.values():
        first, names = (
            unregistered[0],
            [unregistered_tensor.name for unregistered_tensor in unregistered],
        )
        if first.kind == "computed":
            made = first.value.stack if first.value.op else first.assigned
            yield cause("non-leaf", "stray.computed", at=made, of=names, op=Op(first.value.op))
            continue
        if flow.trace.made(first.value):
            reason = "stray.in-forward"
        elif first.kind == "tensor":
            reason = "stray.tensor"
        else:  # only `register_buffer` leaves a parameter itself unregistered
            reason = "stray.buffer" if first.holder_type == "Parameter" else "stray.container"
        found = cause("unregistered", at=first.assigned, of=names, holder=first.holder)
        created = _outside(first.value.stack, first.assigned)
        yield found.plus(reason, container=first.holder_type, created=created)


def _outside(made: Stack, assigned: Stack) -> Stack:
    """The part of a creation stack at the level of the assignment."""
    return made[-len(assigned) :] if assigned and len(made) >= len(assigned) else ()


def _should_train(flow: Flow, unregistered_tensor: UnregisteredTensor) -> bool:
    value = unregistered_tensor.value
    if value in flow.trace.inputs or _copies_a_result(flow, value):
        return False
    if unregistered_tensor.kind == "layer":
        return True
    if flow.trace.made(value):
        return False  # state that the forward pass has left behind
    if unregistered_tensor.kind == "computed":  # a view of a real parameter trains with it
        leaves = [source for source in differentiated([value]) if source.leaf]
        return not any(leaf in flow.parameter_of for leaf in leaves)
    return not is_data(flow, value)


def _copies_a_result(flow: Flow, value: Value) -> bool:
    """A parameter wrapped around a traced result is a cut, and is reported as one."""
    if not value.parameter or not flow.trace.made(value):
        return False
    return any(source.leaf and source is not value for source in reach([value], flow.sources))


def _unheld(flow: Flow) -> Iterator[Cause]:
    """Layers that the model's forward uses and no module holds: globals and temporaries."""
    trace = flow.trace
    known = {
        *flow.parameter_of,
        *trace.inputs,
        *(unregistered_tensor.value for unregistered_tensor in trace.unregistered),
    }
    groups: dict[Any, list[Value]] = defaultdict(list)
    for value in trace.values:
        is_traced_use = value.op and value.requires_grad and value.time <= trace.forward_end
        if is_traced_use:
            for source in value.sources:
                if source.parameter and source.requires_grad and source not in known:
                    known.add(source)
                    if source in flow.reached and not _copies_a_result(flow, source):
                        groups[site(source.stack)].append(source)
    for values in groups.values():
        reason = "stray.rebuilt" if trace.made(values[0]) else "stray.unheld"
        yield cause("unregistered", reason, at=values[0].stack, number=len(values))
