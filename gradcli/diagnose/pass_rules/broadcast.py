"""A loss whose prediction and target expand against each other, as Nx1 and N do to NxN."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import zip_longest

from gradcli.diagnose.cause import Cause, Op, cause
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.facts import ops
from gradcli.facts.stacks import site
from gradcli.facts.trace import (
    Value,
    reach,
)

Pair = tuple[Value, Value]


def check(flow: Flow) -> Iterator[Cause]:
    loss_part = flow.loss_part
    reported: set[object] = set()
    expanded: set[Value] = set()
    for value in sorted(loss_part, key=lambda v: v.time):
        if expanded and not expanded.isdisjoint(value.sources):
            expanded.add(value)
        elif (pair := _expanding_pair(flow, value)) and not _meant(flow, value, pair, loss_part):
            expanded.add(value)
            if site(value.stack) not in reported:
                reported.add(site(value.stack))
                found = cause("loss-broadcast", at=value.stack, op=Op(value.op), full=_full(pair))
                yield found.plus("broadcast.pairs", a=pair[0].shape, b=pair[1].shape)


def _full(pair: Pair) -> tuple[int, ...]:
    sizes = zip_longest(*(reversed(operand.shape) for operand in pair), fillvalue=1)
    return tuple(map(max, sizes))[::-1]


def _expanding_pair(flow: Flow, value: Value) -> Pair | None:
    is_loss = value.kind in ops.BROADCAST_LOSSES
    if not (is_loss or value.kind in ops.ARITHMETIC) or len(value.sources) < 2:
        return None
    a, b = pair = value.sources[0], value.sources[1]
    if a.shape == b.shape or math.prod(_full(pair)) <= a.size or _viewed(a) is _viewed(b):
        return None
    alike = [size for size in a.shape if size != 1] == [size for size in b.shape if size != 1]
    if is_loss:
        return pair if alike or (a.requires_grad and a.size > 1) else None
    odd = alike and len(a.shape) != len(b.shape) and not any(map(flow.is_weight, pair))
    return pair if odd else None


def _meant(flow: Flow, value: Value, pair: Pair, loss_part: dict[Value, None]) -> bool:
    """Recognise a pairwise term."""
    if all(map(_gained_an_axis, pair)):
        return True
    if value.kind in ops.BROADCAST_LOSSES:
        return False
    full = _full(pair)
    after = reach(
        [value], lambda v: [u for u in flow.consumers[v] if u in loss_part and v.shape == full]
    )
    wider = max(pair, key=lambda operand: len(operand.shape))
    for_this_op = wider.in_call == value.in_call and wider not in flow.trace.outputs
    if (
        for_this_op
        and _gained_an_axis(wider)
        and not any(map(flow.is_layer, flow.consumers[wider]))
    ):
        needs_pairs = any(user.kind not in ops.SEPARABLE for user in after)
        if (pair[0].requires_grad and pair[1].requires_grad) or (
            needs_pairs and wider.time > _last_layer(flow, value)
        ):
            return True
    for user in after:
        others = [source for source in user.sources if source not in after and source.shape == full]
        if _reads_a_matrix(user, full) or not all(_expands_too(flow, other) for other in others):
            return True
    return False


def _gained_an_axis(value: Value) -> bool:
    source = value.sources[0] if value.kind in ops.RESHAPES and value.sources else value
    return len(source.shape) < len(value.shape) and source.size == value.size


def _last_layer(flow: Flow, value: Value) -> int:
    """When the prediction was made. A tensor that was shaped before is as the data gave it."""
    upstream = reach(
        [value], lambda v: () if flow.is_layer(v) or not v.requires_grad else v.sources
    )
    return max((v.time for v in upstream if flow.is_layer(v)), default=0)


def _reads_a_matrix(user: Value, full: tuple[int, ...]) -> bool:
    """Any op that tells rows from columns; not one that goes element by element, or adds up."""
    if user.kind in ops.MATRIX_OPS or user.shape == full:
        return user.kind in ops.MATRIX_OPS
    blind = ops.SUMS | ops.NORMS | ops.RESHAPES | ops.JOINS | ops.BROADCASTS
    return user.kind not in blind and (user.size > 1 or user.kind == "trace")


def _expands_too(flow: Flow, value: Value) -> bool:
    """A full-shaped tensor that got its shape from the same mistake."""
    same_shape = reach([value], lambda v: [s for s in v.sources if s.shape == value.shape])
    return any(_expanding_pair(flow, each) for each in same_shape)


def _viewed(value: Value) -> Value:
    while (value.kind in ops.RESHAPES or value.op == "detach") and value.sources:
        if value.sources[0].size != value.size:
            break
        value = value.sources[0]
    return value
