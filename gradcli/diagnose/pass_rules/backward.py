"""Why backward raised."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from itertools import islice

from gradcli.diagnose.cause import Cause, Op, cause
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.diagnose.pass_rules.statements import Spread, enclosing
from gradcli.facts.stacks import Stack, site
from gradcli.facts.trace import (
    Failure,
    Overwrite,
    Value,
    differentiated,
    reach,
)


def explain(flow: Flow, failure: Failure) -> Cause:
    value = failure.node.value if failure.node else None
    if "modified by an inplace operation" in failure.message:
        return _in_place(flow, failure, value)
    if "through the graph a second time" in failure.message:
        return _graph_reused(flow, failure, value)
    error = failure.message.strip().partition("\n")[0][:400]
    if value is None:
        return cause("backward-error", "raised.unplaced", at=failure.stack, error=error)
    code, reason = "backward-error", "raised.at-op"
    if re.search("derivative for .* is not implemented|no autograd formula", failure.message):
        code, reason = "non-differentiable", "raised.no-derivative"
    return cause(code, reason, at=value.stack, op=Op.of(value), error=error)


def _in_place(flow: Flow, failure: Failure, saver: Value | None) -> Cause:
    write = _overwrite(flow, saver, failure.message) if saver else None
    if saver is None or write is None:
        stack, error = (saver or failure).stack, failure.message.partition("Hint")[0].strip()
        return cause("in-place", "raised.write-unseen", at=stack, error=error)
    found = cause("in-place", at=write.stack, op=Op.of(saver), saver=saver.stack)
    found = found.plus("raised.write", writer=Op(write.op))
    if write.op == "optimizer.step":
        return found.plus("raised.by-update")
    return found.plus("raised.by-max-norm") if write.op.startswith("embedding") else found


def _overwrite(flow: Flow, saver: Value, message: str) -> Overwrite | None:
    """The first write, after the op ran, to the memory whose version torch complains of."""
    versions = re.search(r"is at version (\d+); expected version (\d+)", message)
    now, expected = map(int, versions.groups()) if versions else (-1, -1)
    sizes = re.search(r"\[\S+ \[([\d, ]*)\]\]", message)
    shape = sorted(map(int, re.findall(r"\d+", sizes[1]))) if sizes else None
    results = [v for v in flow.trace.values if v.stack is saver.stack]  # of the same call
    candidates = []
    for value in (saver, *saver.sources, *results):
        writes = value.memory.writes if value.memory else []
        later = [w for w in writes if w.version > expected and w.time > saver.time]
        # An op that works in place can overwrite what it has just saved itself.
        own = [w for w in writes if w.version > expected and w.stack is saver.stack]
        if later or own:
            fit = (writes[-1].version == now, sorted(value.shape) == shape)
            candidates.append((fit, (own or later)[0]))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _graph_reused(flow: Flow, failure: Failure, freed: Value | None) -> Cause:
    # An LSTM's state was not itself differentiated, though its sibling, the output, was.
    carried, unspent = _carried(flow, freed, lambda value: value.spent)
    if carried is None:
        carried, unspent = _carried(flow, freed, lambda value: value.time < flow.trace.since)
    if carried is None:
        return cause("graph-reused", "raised.carrier-unseen", at=failure.stack)
    user = next((value.stack for value in unspent if carried in value.sources), ())
    holder = _holder(flow, carried, failure)
    return cause("graph-reused", "raised.carried", at=holder, user=user, backward=failure.stack)


def _carried(
    flow: Flow, freed: Value | None, is_old: Callable[[Value], bool]
) -> tuple[Value | None, Collection[Value]]:
    """The old value nearest to the loss that leads to the freed one, and what was searched."""
    searched = reach(
        flow.trace.roots, lambda v: v.sources if v.requires_grad and not is_old(v) else ()
    )
    old = (value for value in searched if value.requires_grad and not value.leaf and is_old(value))
    if freed:
        for value in islice(old, 20):
            # The results of one call share their stack.
            if any(freed and v.stack is freed.stack for v in differentiated([value])):
                return value, searched
    return None, searched


def _holder(flow: Flow, carried: Value, failure: Failure) -> Stack:
    """The line that keeps the tensor instead of returning it; at most, the training loop's."""
    if any(
        site(unregistered_tensor.value.stack) == site(carried.stack)
        for unregistered_tensor in flow.trace.unregistered
    ):
        return carried.stack
    loop = {(frame.file, frame.function) for frame in failure.stack if not frame.library}
    depth = next((i for i, f in enumerate(carried.stack) if (f.file, f.function) in loop), 0)
    for inner, frame in enumerate(carried.stack[:depth]):
        spread = Spread(frame.line)
        spread.follow(enclosing(frame)[-1].body, set())
        kept = any(path[1:] or not spread.returned for path in spread.stored)
        if kept and not frame.library:
            return carried.stack[inner:]
    return carried.stack[depth:]
