"""Which op turned a live gradient into zeros, and whether that passes by itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gradcli.diagnose import gradients
from gradcli.diagnose.flow import Flow, reach
from gradcli.diagnose.source import found_at, op_text, site, value_text
from gradcli.errors import listing
from gradcli.facts.passes import Node, Parameter, Value
from gradcli.report.model import Finding
from gradcli.report.names import say

STEPS = frozenset(
    [
        "round",
        "floor",
        "ceil",
        "trunc",
        "fix",
        "sign",
        "sgn",
        "heaviside",
        "bernoulli",
        "normal",
        "floor_divide",
        "floordiv",
    ]
)
"""Ops whose derivative is zero everywhere."""

SATURATING = frozenset(
    [
        "relu",
        "relu6",
        "clamp",
        "clip",
        "clamp_min",
        "clamp_max",
        "hardtanh",
        "hardsigmoid",
        "hardswish",
        "threshold",
        "sigmoid",
        "tanh",
        "softmax",
        "softplus",
        "gelu",
        "silu",
        "elu",
        "exp",
        "hardshrink",
        "softshrink",
        "maximum",
        "minimum",
        "max",
        "min",
    ]
)
LINEAR = ("linear", "conv", "add", "sub", "rsub", "matmul", "expand", "repeat", "multi_head")
GATHERING = ("Cat", "Stack", "CopySlices", "IndexPut", "Scatter", "PadNd")
"""Backward nodes that only hand each operand its share of the gradient."""


class Cause(NamedTuple):
    kind: str  # op, zeros, cancels, chance or weights
    value: Value  # the op's result
    zeros: frozenset[Value] = frozenset()  # where its all-zero factors come from


def check(flow: Flow) -> Iterator[Finding]:
    facts = flow.facts
    zeroed = facts.with_status("zero")
    if not zeroed or facts.loss != facts.loss:
        return
    search = _Search(flow)
    causes = gradients.origins(
        facts, search.into, lambda h: h.zero, search.cause, search.cancellation
    )
    of = {p: causes.get(p.value, []) if p.value else [] for p in zeroed}
    passing = _passing(flow, of)
    stuck = _clusters(flow, {p: of[p] for p in zeroed if p not in passing})
    groups: dict[Any, tuple[Cause | None, list[Parameter]]] = {}
    for parameter in zeroed:
        cause = passing.get(parameter) or next(iter(of[parameter]), None)
        cause = stuck.get(cause, cause) if cause and parameter not in passing else cause
        key = cause and (parameter in passing, cause.kind, site(cause.value.stack))
        groups.setdefault(key, (cause, []))[1].append(parameter)
    for cause, parameters in groups.values():
        names = [parameter.name for parameter in parameters]
        message = say(names, "gets a gradient", "get gradients") + " of exactly zero"
        if cause is None:
            notes = ["the graph is whole; the op that zeroes the gradient was not seen"]
            yield found_at((), "zero-gradient", message, subjects=names, notes=notes, help="")
        elif parameters[0] in passing:
            notes = [_why_harmless(flow, cause)]
            details: dict[str, Any] = {
                "severity": "info",
                "subjects": names,
                "notes": notes,
                "help": "",
            }
            yield found_at(cause.value.stack, "zero-gradient", message, **details)
        else:
            yield _fault(flow, cause, message, names)


def _is_zero(value: Value) -> bool:
    return bool(value.health and value.health.zero)


class _Search:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.into = gradients.arrivals(flow.facts)

    def cause(self, node: Node) -> Cause:
        """A node was sent a live gradient and passed zeros on."""
        value = node.value
        if value.op.strip("_") in STEPS:
            return Cause("op", value)
        if any(part in node.name for part in GATHERING):
            return self.upstream(node)
        if factors := self.factors(value):
            return self.from_factors(value, factors)
        if any(part in node.name for part in ("Rnn", "Lstm")):  # a fused stack of layers
            return self.upstream(node)
        if "dropout" in value.op and value.health and value.health.size < 16:
            return Cause("chance", value)
        cancels = value.op.strip("_").startswith(LINEAR) or value.op.endswith("_norm")
        return Cause("cancels" if cancels else "op", value)

    def cancellation(self, value: Value, users: list[Value]) -> Cause:
        """Live gradients add up to zero. Blame the op where their paths join."""
        onward = [reach([user], self.flow.consumers.__getitem__) for user in users[:4]]
        joins = [other for other in onward[0] if all(other in each for each in onward)]
        return Cause("cancels", min(joins, key=lambda join: join.time, default=value))

    def factors(self, value: Value) -> list[Value]:
        """All-zero operands, but not a bias or a running mean, which multiply nothing."""
        operands = list(value.sources)
        if value.op.endswith("_norm") and not value.op.startswith("linalg"):
            operands = operands[:1] + [operand for operand in operands[1:] if operand.leaf][:1]
        elif value.op.startswith(("linear", "conv", "addmm", "multi_head", "lstm", "gru", "rnn")):
            operands = [
                operand for operand in operands if len(operand.shape) != 1 or not operand.leaf
            ]
        elif value.op in ("cat", "stack", "__setitem__", "add", "add_", "sub", "sub_"):
            return []
        elif value.op in ("__getitem__", "embedding", "gather", "index_select"):
            operands = [operand for operand in operands if not operand.live and not operand.leaf]
            operands = [operand for operand in operands if operand.random]
        return [operand for operand in operands if _is_zero(operand)]

    def from_factors(self, value: Value, factors: list[Value]) -> Cause:
        def onward(zero: Value) -> list[Value]:
            return [] if zero.leaf else [source for source in zero.sources if _is_zero(source)]

        chain = reach(factors, onward)
        if any(
            zero.random and not zero.live and zero.time >= self.flow.facts.start for zero in chain
        ):
            return Cause("chance", value)
        starts = frozenset(zero for zero in chain if not onward(zero))
        dead = [start for start in starts if start.live and not start.leaf]
        if dead:  # the same op that stops the gradient of the layers before it
            first = min(dead, key=lambda start: start.time)
            return self.cause(Node("", first))._replace(zeros=starts)
        return Cause("zeros", value, starts)

    def upstream(self, node: Node) -> Cause:
        """Part of the gradient was zero already. Find the op that made it so."""
        while node.incoming and node.incoming.zeros:
            edges = [edge for edge in self.into[node] if edge.health.zeros]
            if not edges:
                break
            node, sent = edges[0]
            received = node.incoming
            if not received or received.zeros * sent.size < sent.zeros * received.size:
                break
        weights = [s for s in node.value.sources if s.parameter and s.health and s.health.zeros]
        if weights and node.value.op.startswith(("linear", "conv", "mul")):
            return Cause("zeros", node.value, frozenset(weights[:1]))
        return Cause("op", node.value)


def _passing(flow: Flow, causes: dict[Parameter, list[Cause]]) -> dict[Parameter, Cause]:
    """The parameters whose gradient will come by itself, or is zero by symmetry."""
    moving = {p.value for p in flow.facts.parameters if p.row.status == "ok"}
    moving |= {stray.value for stray in flow.facts.strays}
    passing: dict[Parameter, Cause] = {}
    while True:
        before = len(passing)
        for parameter, own in causes.items():
            for cause in () if parameter in passing else own:
                if cause.kind == "chance" or not cause.zeros.isdisjoint(moving):
                    passing[parameter] = cause
                    moving.add(parameter.value)
                    break
                if cause.kind == "cancels" and sum(size > 1 for size in parameter.row.shape) <= 1:
                    siblings = [p for p in causes if cause in causes[p] and len(p.row.shape) > 1]
                    if not siblings or siblings == [parameter]:
                        passing[parameter] = cause
                        break
        if len(passing) == before:
            return passing


def _clusters(flow: Flow, causes: dict[Parameter, list[Cause]]) -> dict[Cause, Cause]:
    """Zero parameters that block each other are one fault. Map each cause to its cluster's."""
    clusters: list[tuple[set[Value], list[Cause]]] = []
    for parameter, own in causes.items():
        if own and own[0].kind == "zeros" and (members := {z for z in own[0].zeros if z.leaf}):
            members |= {parameter.value} if parameter.value and _is_zero(parameter.value) else set()
            touching = [cluster for cluster in clusters if cluster[0] & members]
            clusters = [cluster for cluster in clusters if not cluster[0] & members]
            joined = [own[0], *(cause for _, others in touching for cause in others)]
            clusters.append((members.union(*(values for values, _ in touching)), joined))
    return {
        cause: max(joined, key=lambda c: c.value.time)._replace(zeros=frozenset(members))
        for members, joined in clusters
        for cause in joined
    }


def _named(flow: Flow, values: frozenset[Value]) -> list[str]:
    return [parameter.name for value, parameter in flow.parameter_of.items() if value in values]


def _why_harmless(flow: Flow, cause: Cause) -> str:
    if cause.kind == "chance":
        return "a random mask, as in stochastic depth, dropped this branch in this pass"
    if cause.kind == "cancels" and not cause.zeros:
        return "a shift that a later softmax, normalisation or difference removes has no gradient"
    names = _named(flow, cause.zeros)
    zeros = say(names, "starts", "start") if names else "a parameter starts"
    return f"{zeros} at zero, which blocks the gradient only until the first updates"


def _fault(flow: Flow, cause: Cause, message: str, names: list[str]) -> Finding:
    value, op, also = cause.value, value_text(cause.value), {}
    operand = value.sources[0].health if value.sources else None
    help = ""
    if cause.kind == "zeros":
        weights = _named(flow, cause.zeros)
        inputs = [flow.facts.inputs[zero] for zero in cause.zeros if zero in flow.facts.inputs]
        origin = min(cause.zeros, key=lambda zero: zero.time)
        also = {"the zeros come from here": origin.stack if origin.op else ()}
        if len(weights) > 1:
            note = (
                f"{listing(weights)} are all zero, and each one's gradient is a multiple of another"
            )
            help = "start all but one of the factors with random values"
        elif origin.health and not origin.health.size:
            note, help = f"{op} works on an empty tensor", "use a batch that exercises this branch"
        else:
            zero = listing(weights or inputs) or "its other operand"
            note = f"at {op}, {zero} is all zeros, and so is the gradient that passes through"
            help = "give that operand values other than zero"
    elif cause.kind == "cancels":
        note = f"the gradients that {op} passes back cancel out exactly"
        help = "check for a value that is subtracted from itself, or normalised over one element"
    elif value.op.strip("_") in STEPS:
        note = f"the derivative of {op} is zero everywhere"
        help = "use a straight-through estimator, `x + (f(x) - x).detach()`, as the last op"
    elif value.op.strip("_") in SATURATING and operand and operand.low <= operand.high:
        span = (
            f"is {operand.low:.3g}"
            if operand.low == operand.high
            else (f"lies between {operand.low:.3g} and {operand.high:.3g}")
        )
        note = f"{op} is flat here: its input {span}"
        help = (
            f"bring the input to where {op_text(value.op)} has a slope, or use an op that keeps one"
        )
    else:
        note = f"{op} receives a gradient, and passes only zeros on to these parameters"
        help = "check that this op keeps the part of its input that they produce"
    return found_at(
        value.stack, "zero-gradient", message, also, subjects=names, notes=[note], help=help
    )
