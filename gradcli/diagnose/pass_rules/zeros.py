"""Which op turned a live gradient into zeros, and whether that passes by itself."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from gradcli.diagnose.cause import Cause
from gradcli.diagnose.pass_rules import gradients
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.diagnose.pass_rules.zero_causes import ZeroSource, explain_zero
from gradcli.diagnose.thresholds import FEW_DROPOUT_ELEMENTS
from gradcli.facts import ops
from gradcli.facts.stacks import site
from gradcli.facts.trace import (
    Node,
    Parameter,
    TensorSummary,
    Value,
    reach,
)

LINEAR = ("linear", "conv", "add", "sub", "rsub", "matmul", "expand", "repeat", "multi_head")
GATHERING = ("Cat", "Stack", "CopySlices", "IndexPut", "Scatter", "PadNd")
"""Backward nodes that only hand each operand its share of the gradient."""


def check(flow: Flow) -> Iterator[Cause]:
    trace = flow.trace
    zeroed = trace.with_status("zero")
    if not zeroed or math.isnan(trace.loss or 0.0):
        return
    search = _Search(flow)
    blocks = gradients.origins(
        trace, search.into, lambda h: h.zero, search.block, search.cancellation
    )
    of = {p: blocks.get(p.value, []) if p.value and not p.hidden else [] for p in zeroed}
    passing = _passing(flow, of)
    stuck = _clusters(flow, {p: of[p] for p in zeroed if p not in passing})
    groups: dict[Any, tuple[ZeroSource | None, list[Parameter]]] = {}
    for parameter in zeroed:
        block = passing.get(parameter) or next(iter(of[parameter]), None)
        block = stuck.get(block, block) if block and parameter not in passing else block
        key = block and (parameter in passing, block.kind, site(block.value.stack))
        groups.setdefault(key, (block, []))[1].append(parameter)
    for block, parameters in groups.values():
        yield explain_zero(flow, block, parameters[0] in passing).of(p.name for p in parameters)


def _is_zero(value: Value) -> bool:
    return bool(value.summary and value.summary.zero)


def _is_spent(gradient: TensorSummary | None) -> bool:
    """Zeros, but for NaN that a mask goes on to drop. It is an earlier node that stopped it."""
    return (
        gradient is not None and 0 < gradient.nans == gradient.size - gradient.zeros < gradient.size
    )


class _Search:
    """The search of one pass for the ops that turn gradients into zeros."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.into = gradients.arrivals(flow.trace)
        self.sending = {
            node.value for node in flow.trace.nodes if any(h and not h.zero for h in node.outgoing)
        }

    def block(self, node: Node) -> ZeroSource:
        """A node was sent a live gradient and passed zeros on."""
        while _is_spent(node.incoming) and self.into[node]:
            node = self.into[node][0].sender
        value = node.value
        if value.kind in ops.STEPS:
            return ZeroSource("op", value)
        if any(part in node.name for part in GATHERING):
            return self.upstream(node)
        if factors := self.factors(value):
            return self.from_factors(value, factors)
        if any(part in node.name for part in ("Rnn", "Lstm")):  # a fused stack of layers
            return self.upstream(node)
        if draws := self.drawn_in_python(value):
            return ZeroSource("chance", value, draws=draws)
        if "dropout" in value.op and value.summary and value.summary.size < FEW_DROPOUT_ELEMENTS:
            return ZeroSource("chance", value, draws=value.size)
        cancels = value.kind.startswith(LINEAR) or value.op.endswith("_norm")
        return ZeroSource("cancels" if cancels else "op", value)

    def cancellation(self, value: Value, users: list[Value]) -> ZeroSource:
        """Live gradients add up to zero. Blame the op where their paths join."""
        onward = [reach([user], self.flow.consumers.__getitem__) for user in users[:4]]
        joins = [other for other in onward[0] if all(other in each for each in onward)]
        return ZeroSource("cancels", min(joins, key=lambda join: join.time, default=value))

    def factors(self, value: Value) -> list[Value]:
        """All-zero operands, but not a bias or a running mean, which multiply nothing."""
        operands, is_weight = list(value.sources), self.flow.is_weight
        if value.op.endswith("_norm") and not value.op.startswith("linalg"):
            operands = operands[:1] + list(filter(is_weight, operands[1:]))[:1]
        elif value.op.startswith(("linear", "conv", "addmm", "multi_head", "lstm", "gru", "rnn")):
            operands = [each for each in operands if len(each.shape) != 1 or not is_weight(each)]
        elif value.kind in (*ops.JOINS, "add", "sub") or value.op.endswith(("_loss", "_entropy")):
            return []
        elif value.kind in ops.LOOKUPS:
            operands = [
                each for each in operands if each.random and not (each.requires_grad or each.leaf)
            ]
        return [operand for operand in operands if _is_zero(operand)]

    def from_factors(self, value: Value, factors: list[Value]) -> ZeroSource:
        def onward(zero: Value) -> list[Value]:
            return [] if zero.leaf else [source for source in zero.sources if _is_zero(source)]

        chain = reach(factors, onward)
        starts = frozenset(zero for zero in chain if not onward(zero))
        if draws := max(map(self.draws, chain)):
            return ZeroSource("chance", value, starts, draws)
        dead = [start for start in starts if start.requires_grad and not start.leaf]
        if learnt := frozenset(leaf for start in dead for leaf in self.moved_by(start)):
            return ZeroSource("zeros", value, learnt)
        if dead:  # the same op that stops the gradient of the layers before it
            first = min(dead, key=lambda start: start.time)
            return self.block(Node("", first))._replace(zeros=starts)
        return ZeroSource("zeros", value, starts)

    def moved_by(self, zero: Value) -> list[Value]:
        """The parameters that get a gradient through a zero such as `1 - gate`, and so move it."""

        def onward(value: Value) -> list[Value]:
            live = [
                source for source in value.sources if source.requires_grad and value in self.sending
            ]
            return list(filter(self.flow.is_weight, live)) or live * (len(live) == 1)

        found = map(self.flow.parameter_of.get, reach([zero], onward))
        return [p.value for p in found if p and p.value and p.row.status == "ok"]

    def draws(self, zero: Value) -> int:
        """How many random numbers a mask stands on; 0 if it follows from the data."""
        if zero.requires_grad or not zero.random or zero.time < self.flow.trace.start:
            return 0
        upstream = reach([zero], lambda v: [source for source in v.sources if source.random])
        drawn = (value for value in upstream if value.op in ops.RANDOM)
        return 0 if all(map(self.is_sample, drawn)) else max(min(v.size for v in upstream), 1)

    def drawn_in_python(self, value: Value) -> int:
        """Likewise for a factor of zero that is a Python number, taken out of a random mask."""
        masks = (mask for escape in value.entered for mask in escape.sources)
        return max(map(self.draws, masks), default=0) if value.number == 0 else 0

    def is_sample(self, drawn: Value) -> bool:
        """Random numbers that a layer is applied to are made-up data, and no noise."""

        def onward(value: Value) -> list[Value]:
            ends = (
                value.requires_grad or _is_zero(value) or value.kind in ops.COMPARISONS | ops.STEPS
            )
            return [] if ends else self.flow.consumers[value]

        return any(map(self.flow.is_layer, reach([drawn], onward)))

    def upstream(self, node: Node) -> ZeroSource:
        """Part of the gradient was zero already. Find the op that made it so."""
        while node.incoming and node.incoming.zeros:
            edges = [edge for edge in self.into[node] if edge.summary.zeros]
            if not edges:
                break
            node, sent = edges[0]
            received = node.incoming
            if not received or received.zeros * sent.size < sent.zeros * received.size:
                break
        weights = [s for s in node.value.sources if s.parameter and s.summary and s.summary.zeros]
        if weights and node.value.op.startswith(("linear", "conv", "mul")):
            return ZeroSource("zeros", node.value, frozenset(weights[:1]))
        return ZeroSource("op", node.value)


def _passing(flow: Flow, blocks: dict[Parameter, list[ZeroSource]]) -> dict[Parameter, ZeroSource]:
    """The parameters whose gradient will come by itself, or is zero by symmetry."""
    moving = {p.value for p in flow.trace.parameters if p.row.status == "ok"}
    moving |= {unregistered_tensor.value for unregistered_tensor in flow.trace.unregistered}
    spoils_a_weight = {c for p, own in blocks.items() for c in own if not _is_shift(p, c)}
    passing: dict[Parameter, ZeroSource] = {}
    while True:
        before = len(passing)
        for parameter, own in blocks.items():
            for block in () if parameter in passing else own:
                if block.kind == "chance" or not block.zeros.isdisjoint(moving):
                    passing[parameter] = block
                    moving.add(parameter.value)
                    break
                if block.kind == "cancels" and block not in spoils_a_weight:
                    passing[parameter] = block
                    break
        if len(passing) == before:
            return passing


def _is_shift(parameter: Parameter, block: ZeroSource) -> bool:
    """A bias, or a tensor that is itself added or subtracted."""
    added = block.value.kind.startswith(("add", "sub", "expand", "repeat"))
    return len(parameter.row.shape) <= 1 or (added and parameter.value in block.value.sources)


def _clusters(
    flow: Flow, blocks: dict[Parameter, list[ZeroSource]]
) -> dict[ZeroSource, ZeroSource]:
    """Zero parameters that block each other are one fault. Map each block to its cluster's."""
    clusters: list[tuple[set[Value], list[ZeroSource]]] = []
    for parameter, own in blocks.items():
        if own and own[0].kind == "zeros" and (members := {z for z in own[0].zeros if z.leaf}):
            members |= {parameter.value} if parameter.value and _is_zero(parameter.value) else set()
            touching = [cluster for cluster in clusters if cluster[0] & members]
            clusters = [cluster for cluster in clusters if not cluster[0] & members]
            joined = [own[0], *(block for _, others in touching for block in others)]
            clusters.append((members.union(*(values for values, _ in touching)), joined))
    return {
        block: max(joined, key=lambda c: c.value.time)._replace(zeros=frozenset(members))
        for members, joined in clusters
        for block in joined
    }
