"""Which op turned a live gradient into zeros, and whether that passes by itself."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from gradcli.diagnose.passes import gradients
from gradcli.diagnose.passes.flow import Flow, reach
from gradcli.diagnose.passes.zero_causes import STEPS, Cause, zero_finding
from gradcli.diagnose.source import site
from gradcli.facts.trace import Node, Parameter, Value
from gradcli.report.model import Finding

LINEAR = ("linear", "conv", "add", "sub", "rsub", "matmul", "expand", "repeat", "multi_head")
JOINING = ("cat", "stack", "__setitem__", "add", "add_", "sub", "sub_")
GATHERING = ("Cat", "Stack", "CopySlices", "IndexPut", "Scatter", "PadNd")
"""Backward nodes that only hand each operand its share of the gradient."""


def check(flow: Flow) -> Iterator[Finding]:
    facts = flow.facts
    zeroed = facts.with_status("zero")
    if not zeroed or math.isnan(facts.loss or 0.0):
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
        yield zero_finding(flow, cause, names, passes=parameters[0] in passing)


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
        elif value.op in JOINING or value.op.endswith(("_loss", "cross_entropy")):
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
    spoils_a_weight = {c for p, own in causes.items() for c in own if not _is_shift(p, c)}
    passing: dict[Parameter, Cause] = {}
    while True:
        before = len(passing)
        for parameter, own in causes.items():
            for cause in () if parameter in passing else own:
                if cause.kind == "chance" or not cause.zeros.isdisjoint(moving):
                    passing[parameter] = cause
                    moving.add(parameter.value)
                    break
                if cause.kind == "cancels" and cause not in spoils_a_weight:
                    passing[parameter] = cause
                    break
        if len(passing) == before:
            return passing


def _is_shift(parameter: Parameter, cause: Cause) -> bool:
    """A bias, or a tensor that is itself added or subtracted."""
    added = cause.value.op.strip("_").startswith(("add", "sub", "expand", "repeat"))
    return len(parameter.row.shape) <= 1 or (added and parameter.value in cause.value.sources)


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
