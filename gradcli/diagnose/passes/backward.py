"""Why backward raised."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from itertools import islice

from gradcli.diagnose.passes.flow import Flow, reach
from gradcli.diagnose.passes.statements import spread, statements_in
from gradcli.diagnose.source import enclosing, found_at, op_text, site, value_text
from gradcli.facts.trace import Failure, Stack, Value, Write
from gradcli.report.model import Finding


def explain(flow: Flow, failure: Failure) -> Finding:
    value = failure.node.value if failure.node else None
    if "modified by an inplace operation" in failure.message:
        return _in_place(flow, failure, value)
    if "through the graph a second time" in failure.message:
        return _graph_reused(flow, failure, value)
    notes = [failure.message.strip().partition("\n")[0][:400]]
    if value is None:
        return found_at(failure.stack, "backward-error", "backward raised an error", notes=notes)
    if re.search("derivative for .* is not implemented|no autograd formula", failure.message):
        return found_at(
            value.stack, "non-differentiable", f"{value_text(value)} has no derivative", notes=notes
        )
    return found_at(
        value.stack, "backward-error", f"the backward of {value_text(value)} raised", notes=notes
    )


def _in_place(flow: Flow, failure: Failure, saver: Value | None) -> Finding:
    message = "a tensor that backward needs was overwritten"
    write = _overwrite(flow, saver, failure.message) if saver else None
    if saver is None or write is None:
        notes = [
            "the write was not seen; torch says: " + failure.message.partition("Hint")[0].strip()
        ]
        return found_at(saver.stack if saver else failure.stack, "in-place", message, notes=notes)
    note = f"{op_text(write.op)} writes in place to a tensor that {value_text(saver)} had saved"
    found = found_at(write.stack, "in-place", message, {"saved here": saver.stack}, notes=[note])
    if write.op == "optimizer.step":
        found.notes.append("the graph was built before this update, and differentiated after it")
        found.help = (
            "run `backward()` before the update, or recompute or `.detach()` the older value"
        )
    elif write.op.startswith("embedding"):
        found.help = "`max_norm` rescales the weight in place; use a `.clone()` of it elsewhere"
    return found


def _overwrite(flow: Flow, saver: Value, message: str) -> Write | None:
    """The first write, after the op ran, to the memory whose version torch complains of."""
    versions = re.search(r"is at version (\d+); expected version (\d+)", message)
    now, expected = map(int, versions.groups()) if versions else (-1, -1)
    sizes = re.search(r"\[\S+ \[([\d, ]*)\]\]", message)
    shape = sorted(map(int, re.findall(r"\d+", sizes[1]))) if sizes else None
    results = [v for v in flow.facts.values if v.stack is saver.stack]  # of the same call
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


def _graph_reused(flow: Flow, failure: Failure, freed: Value | None) -> Finding:
    message = "backward reaches a graph that an earlier backward has freed"
    # An LSTM's state was not itself differentiated, though its sibling, the output, was.
    carried, unspent = _carried(flow, freed, lambda value: value.spent)
    if carried is None:
        carried, unspent = _carried(flow, freed, lambda value: value.time < flow.facts.start)
    if carried is None:
        notes = ["the tensor that leads back into that graph was not seen"]
        return found_at(failure.stack, "graph-reused", message, notes=notes)
    user = next((value for value in unspent if carried in value.sources), None)
    also = {"used again here": user.stack if user else (), "backward fails here": failure.stack}
    note = "a tensor from this line was part of an earlier backward pass, and is part of this one"
    return found_at(_holder(flow, carried, failure), "graph-reused", message, also, notes=[note])


def _carried(
    flow: Flow, freed: Value | None, is_old: Callable[[Value], bool]
) -> tuple[Value | None, Collection[Value]]:
    """The old value nearest to the loss that leads to the freed one, and what was searched."""
    searched = reach(flow.facts.roots, lambda v: v.sources if v.live and not is_old(v) else ())
    old = (value for value in searched if value.live and not value.leaf and is_old(value))
    for value in islice(old, 20) if freed else ():
        # The results of one call share their stack.
        if any(freed and v.stack is freed.stack for v in flow.differentiated([value])):
            return value, searched
    return None, searched


def _holder(flow: Flow, carried: Value, failure: Failure) -> Stack:
    """The line that keeps the tensor instead of returning it; at most, the training loop's."""
    if any(site(stray.value.stack) == site(carried.stack) for stray in flow.facts.strays):
        return carried.stack
    loop = {(frame.file, frame.function) for frame in failure.stack if not frame.library}
    depth = next((i for i, f in enumerate(carried.stack) if (f.file, f.function) in loop), 0)
    for inner, frame in enumerate(carried.stack[:depth]):
        reached, _ = spread(list(statements_in(enclosing(frame)[-1].body)), set(), frame.line)
        kept = any(s.binds for s in reached) and not any(s.returns for s in reached)
        if kept and not frame.library:
            return carried.stack[inner:]
    return carried.stack[depth:]
