"""Follow a damaged gradient back through the backward pass to where the damage began."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

from gradcli.facts.trace import (
    Node,
    TensorSummary,
    Trace,
    Value,
)

C = TypeVar("C", bound=Hashable)

MAX_CAUSES = 16


class Edge(NamedTuple):
    """A gradient on its way out of one node of the autograd graph."""

    sender: Node
    summary: TensorSummary


def arrivals(trace: Trace) -> dict[Node | Value, list[Edge]]:
    """The gradients that each node and leaf was sent. Reentrant checkpoints are spliced in."""
    result: dict[Node | Value, list[Edge]] = defaultdict(list)
    spliced: set[tuple[Node, Node | Value]] = (
        set()
    )  # the edges of a checkpoint for which the nodes inside it stand
    for node in trace.nodes:
        if node.within and not result[node]:
            result[node] = result[node.within]
        for target, summary in zip(node.edges, node.outgoing):
            if node.within and isinstance(target, Value) and not target.leaf:
                outer = (e for e in node.within.edges if isinstance(e, Node) and e.value is target)
                target = next(outer, None)
            if target and summary and (node, target) not in spliced:
                result[target].append(Edge(node, summary))
                spliced.update([(node.within, target)] if node.within else ())
    return result


def origins(
    trace: Trace,
    into: dict[Node | Value, list[Edge]],
    damaged: Callable[[TensorSummary], bool],
    born_in: Callable[[Node], C],
    born_in_sum: Callable[[Value, list[Value]], C],
) -> dict[Value, list[C]]:
    """For each leaf, the causes of the damaged gradients that reached it."""
    passed_on: dict[Node, list[C]] = {}

    def received(target: Node | Value) -> list[C]:
        causes: dict[C, None] = {}
        for sender, summary in into[target]:
            if damaged(summary) and len(causes) < MAX_CAUSES:
                if sender not in passed_on:
                    passed_on[sender] = [born_in(sender)]
                causes.update(dict.fromkeys(passed_on[sender]))
        if causes or not into[target]:
            return list(causes)
        value = target.value if isinstance(target, Node) else target
        return [born_in_sum(value, [edge.sender.value for edge in into[target]])]

    for node in trace.nodes:
        if node.incoming and damaged(node.incoming) and (causes := received(node)):
            passed_on[node] = causes
    leaves = [parameter.value for parameter in trace.parameters if parameter.value]
    return {leaf: received(leaf) for leaf in leaves}
