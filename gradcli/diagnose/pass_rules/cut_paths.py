"""A parameter keeps its gradient, and one of its paths to the loss loses its history."""

from __future__ import annotations

from collections.abc import Iterator

from gradcli.diagnose.cause import Cause, Op, cause
from gradcli.diagnose.pass_rules.cuts import explain_cut, place_of
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.facts import ops
from gradcli.facts.trace import Value, reach

LINEAR = ops.SUMS | ops.KEEPS_NUMBERS | ops.JOINS | {"add", "sub", "neg", "mul", "div"}
IN_A_DENSITY = ops.LOSSES | {"sub", "rsub", "mul", "xlogy", "gather"}
PICKS = {"min", "max", "minimum", "maximum"}


def check(flow: Flow) -> Iterator[Cause]:
    trace = flow.trace
    cuts = [v for v in trace.values if v.time >= trace.start and _loses_history(v)]
    for cut in cuts:
        if cut.op not in ("detach", "data") or flow.leaves_torch(cut) or trace.shows_stops:
            yield from _judge(flow, cut)


def _loses_history(value: Value) -> bool:
    if value.inside_function or value.kind in ops.DISCRETE_ESCAPES:
        return False
    draws = value.op == "sample" or (value.op == "normal" and value.requires_grad)
    return draws or value.cut in ("detached", "no-grad")


def _judge(flow: Flow, cut: Value) -> Iterator[Cause]:
    if (cut.cut == "no-grad" and not flow.trace.shows_stops) or cut not in flow.cut_for:
        return
    # Its numbers, for as long as they go on smoothly and without a gradient.
    loose = reach(
        [cut], lambda v: [u for u in flow.data_users(v) if _carries(u) and not u.requires_grad]
    )
    meetings = [
        (v, u) for v in loose for u in flow.data_users(v) if u.requires_grad and u in flow.reached
    ]
    if not meetings or not (names := flow.trained_behind([cut])):
        return
    if cut.cut != "no-grad" and _is_accident(flow, cut, loose, meetings):
        if cut.cut == "detached":
            found = explain_cut(flow, cut, [], "", code="cut-path")
        else:
            found = cause("cut-path", "path.sample", at=cut.stack, op=Op(cut.op))
        yield found.of(names).plus("path.partial")
    elif flow.trace.shows_stops:
        op = Op("no_grad" if cut.cut == "no-grad" else cut.called or cut.op)
        yield cause("cut-path", "path.meant", at=place_of(cut), of=names, severity="info", op=op)


def _carries(value: Value) -> bool:
    if value.kind in ops.ESCAPES or value.op in ops.ESCAPES:
        return value.op not in ops.DISCRETE_ESCAPES
    return value.floating and value.kind not in ops.STEPS - {"normal"}


def _is_accident(
    flow: Flow, cut: Value, loose: dict[Value, None], meetings: list[tuple[Value, Value]]
) -> bool:
    if any(user.op == "autograd.grad" and value.leaf for value, user in meetings):
        return False  # a new leaf was wanted, as for a gradient penalty
    if cut.op in ("sample", "normal"):
        starts = [cut]
    else:
        rebuilt = (v for v in loose if v.op in ops.REBUILDS and (v.op or v.foreign))
        starts = [v for v in rebuilt if v is cut or cut.op in ops.ESCAPES or flow.leaves_torch(cut)]
    # A `.detach()` after that shows that no gradient was wanted.
    after = reach(
        starts, lambda v: [u for u in flow.data_users(v) if u in loose and u.op != "detach"]
    )
    meetings = [(value, user) for value, user in meetings if value in after]
    if cut.op in ops.GATHERS:
        return any(not _puts_back(cut, user) for _, user in meetings)
    if not meetings or _feeds_back(flow, cut, [user for _, user in meetings]):
        return False
    if cut.op in ("sample", "normal") and any(_scores(flow, cut, user) for _, user in meetings):
        return False
    return not all(_is_target_or_weight(flow, value, user) for value, user in meetings)


def _puts_back(gathered: Value, user: Value) -> bool:
    """This rank's own part is joined to the others' again, with its history."""
    own = reach(gathered.sources, lambda v: v.sources[:1] if v.kind in ops.KEEPS_NUMBERS else ())
    given = reach(user.sources, lambda v: v.sources[:1] if v.kind in ops.KEEPS_NUMBERS else ())
    return user.kind in ops.JOINS and not own.keys().isdisjoint(given)


def _before_layers(flow: Flow, value: Value) -> dict[Value, None]:
    return reach(
        [value], lambda v: () if flow.is_layer(v) else [s for s in v.sources if s.requires_grad]
    )


def _scores(flow: Flow, sample: Value, user: Value) -> bool:
    """The sample meets its own distribution's parameters, as in `log_prob`."""
    siblings = [each for each in flow.trace.values if each.stack == sample.stack and each.cut]
    own = {v for each in (sample, *siblings) for s in each.sources for v in _before_layers(flow, s)}
    others = (s for s in user.sources if s.requires_grad and s is not sample)
    return user.kind in IN_A_DENSITY and any(
        not own.isdisjoint(_before_layers(flow, other)) for other in others
    )


def _feeds_back(flow: Flow, cut: Value, users: list[Value]) -> bool:
    """It comes back as an input of the model that made it, as a simulator's next state does."""
    if cut.op in ops.REBUILDS and all(each.time >= flow.trace.start for each in cut.sources):
        return False  # it went nowhere in between
    weights = {
        v
        for v in reach([cut], lambda v: v.sources if v.requires_grad or v is cut else ())
        if v.leaf
    }
    return any(flow.is_layer(user) and not weights.isdisjoint(user.sources) for user in users)


def _is_target_or_weight(flow: Flow, value: Value, user: Value) -> bool:
    onward = reach([user], lambda v: [u for u in flow.consumers[v] if u in flow.reached])
    live = next(
        (source for source in user.sources if source.requires_grad and source is not value), None
    )
    if live is None or any(map(flow.is_layer, onward)):
        return False
    if user.kind in ops.LOSSES:
        return True
    if user.kind in ("sub", "rsub") and live.shape == value.shape:
        return not all(each.kind in LINEAR for each in onward)
    weighs = user.kind == "mul" or (user.kind == "div" and live.size == 1)
    return weighs and all(each.kind in LINEAR or each.kind in PICKS for each in onward)
