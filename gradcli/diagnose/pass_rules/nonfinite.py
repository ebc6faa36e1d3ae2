"""Where a harmful NaN or Inf is born."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gradcli.diagnose.cause import Cause, Op, cause
from gradcli.diagnose.pass_rules import gradients
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.diagnose.pass_rules.samples import Samples
from gradcli.diagnose.thresholds import SMALLEST_OVERFLOW
from gradcli.facts import ops
from gradcli.facts.stacks import site
from gradcli.facts.trace import (
    Node,
    TensorSummary,
    Trace,
    Value,
    reach,
)


class Birth(NamedTuple):
    """The op at which a NaN or an Inf first appears; with a node, in its backward."""

    value: Value
    node: Node | None = None  # set for a birth in backward


def present(trace: Trace) -> bool:
    return _loss_is_bad(trace) or bool(trace.with_status("non-finite"))


def _loss_is_bad(trace: Trace) -> bool:
    return trace.loss is not None and not math.isfinite(trace.loss)


def _bad(value: Value) -> bool:
    return value.summary is not None and not value.summary.finite


def check(flow: Flow) -> Iterator[Cause]:
    trace = flow.trace
    if not present(trace):
        return
    forward = _Forward(flow)
    roots = filter(_bad, trace.roots if trace.values else ())
    of_loss = next((Birth(forward.birth(root)) for root in roots), None)
    causes = gradients.origins(
        trace,
        into := gradients.arrivals(trace),
        lambda summary: not summary.finite,
        forward.blame,
        lambda value, _: Birth(value),
    )
    # Finite parts that are too small to overflow leave the cause outside this pass.
    for leaf, births in causes.items():
        sizes = [_largest([edge.summary]) for edge in into[leaf] if edge.summary.finite]
        if len(sizes) == len(into[leaf]) and sum(sizes) < SMALLEST_OVERFLOW:
            births.clear()
    groups: dict[Any, tuple[Birth | None, list[str]]] = {}
    if _loss_is_bad(trace):
        groups[of_loss and site(of_loss.value.stack)] = of_loss, []
    for parameter in trace.with_status("non-finite"):
        births = causes.get(parameter.value, []) if parameter.value else []
        # Once the loss is spoilt, what backward makes of it is a consequence.
        in_forward = [birth for birth in births if birth.node is None and _bad(birth.value)]
        blamed: Sequence[Birth | None] = in_forward or ([of_loss] if of_loss else births)
        for birth in blamed or [None]:
            names = groups.setdefault(birth and site(birth.value.stack), (birth, []))[1]
            if names[-1:] != [parameter.name]:
                names.append(parameter.name)
    unseen = "nonfinite.elsewhere" if trace.nodes else "nonfinite.unseen"
    for birth, names in groups.values():
        found = (_explain(flow, birth) if birth else cause("non-finite", unseen)).of(names)
        found = found.carried_by(_samples(flow, birth) if birth else ())
        if _loss_is_bad(trace) and birth == of_loss:
            reason = "nonfinite.loss-and-gradients" if names else "nonfinite.loss"
            found = found.plus(reason, loss=trace.loss)
        yield found


def _samples(flow: Flow, birth: Birth) -> list[int]:
    """From the first tensor of its making that has a batch: a later value, or a gradient."""
    onward = reach([birth.value], lambda v: filter(_bad, flow.consumers[v]) if _bad(v) else ())
    tensors = [(v, v.summary) for v in sorted(onward, key=lambda v: v.time) if not birth.node]
    for node in [birth.node] if birth.node else flow.trace.nodes:
        if node.value in onward:
            targets = (each.value if isinstance(each, Node) else each for each in node.edges)
            tensors += [(each, sent) for each, sent in zip(targets, node.outgoing) if each]
    samples = Samples(flow)
    for value, summary in tensors:
        if summary and not summary.finite:
            found = samples.where(value, summary, math.isnan if summary.nans else math.isinf)
            if found is not None:
                return found
    return []


def _enters_as_data(flow: Flow, value: Value) -> Value | None:
    """The layer that is applied to it, or to what is made of it without a gradient."""
    data = reach(
        [value], lambda v: [u for u in flow.consumers[v] if _bad(u) and not u.requires_grad]
    )
    users = (u for v in data if not v.requires_grad for u in flow.consumers[v] if u.sources[0] is v)
    return next(filter(flow.is_layer, users), None)


class _Forward:
    """Follows non-finite values up the forward pass. One that an op discards ends there."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.births: dict[Value, Value] = {}

    def operands(self, value: Value) -> list[Value]:
        sources = [deeper for s in value.sources for deeper in ([s] if s.summary else s.sources)]
        return [source for source in sources if _bad(source)]

    def innocent(self, value: Value) -> bool:
        if value in self.flow.trace.inputs or value.parameter or not value.summary:
            return False
        unseen_mask = not value.op and not value.summary.nans and value.summary.high < math.inf
        is_mask = value.kind in ops.PLACEHOLDERS or unseen_mask
        return is_mask and not _enters_as_data(self.flow, value)

    def birth(self, start: Value) -> Value:
        unknown = reach([start], lambda v: [] if v in self.births else self.operands(v))
        for value in sorted(unknown, key=lambda v: v.time):
            operands = self.operands(value)
            with_nan = [operand for operand in operands if operand.summary and operand.summary.nans]
            births = [self.births.get(operand, operand) for operand in with_nan or operands]
            guilty = [birth for birth in births if not self.innocent(birth)]
            makes_nan = value.summary and value.summary.nans and not with_nan
            chosen = guilty or ([] if makes_nan else births) or [value]
            self.births.setdefault(value, min(chosen, key=lambda birth: birth.time))
        return self.births[start]

    def blame(self, node: Node) -> Birth:
        """A node made a non-finite gradient: from its own slope, or from what forward saved."""
        value = node.value
        for suspect in [value] if _bad(value) else self.operands(value):
            if not self.innocent(birth := self.birth(suspect)):
                return Birth(birth)
        return Birth(value, node)


def _explain(flow: Flow, birth: Birth) -> Cause:
    value, trace = birth.value, flow.trace
    found = cause("non-finite", at=value.stack, op=Op.of(value), summary=value.summary)
    if birth.node:
        return _in_backward(found, value, birth.node)
    if not _bad(value):
        return found.plus("nonfinite.sum")
    older = not value.op or (value.time < trace.start and not value.hazard)
    older |= value.kind in ops.PLACEHOLDERS and bool(_enters_as_data(flow, value))
    older |= not value.hazard and any(source.unread for source in value.sources)
    if older or value in trace.inputs or value in flow.parameter_of:
        return _given(flow, found, value)
    found = _in_forward(found.plus("nonfinite.forward"), value)
    hidden = trace.loss is not None and not _loss_is_bad(trace)
    return found.plus("nonfinite.hidden") if hidden else found


def _given(flow: Flow, found: Cause, value: Value) -> Cause:
    """A tensor that was non-finite before the pass touched it."""
    reader = next((user.stack for user in flow.consumers[value] if user.stack), ())
    writes = value.memory.writes if value.memory else []
    written = next((write.stack for write in reversed(writes) if write.stack), value.stack)
    found = replace(found, stack=written or reader)
    if name := flow.trace.inputs.get(value):
        return found.plus("nonfinite.input", name=name, reader=reader)
    if (parameter := flow.parameter_of.get(value)) is None:
        layer = _enters_as_data(flow, value)
        if layer is None:
            return found.plus("nonfinite.older", reader=reader)
        return found.plus("nonfinite.data", layer=Op.of(layer), reader=layer.stack)
    found = found.plus("nonfinite.weight", name=parameter.name, reader=reader)
    if writes and writes[-1].op == "optimizer.step":
        half = parameter.row.dtype == "float16"
        return found.plus("nonfinite.half-update" if half else "nonfinite.update")
    return found


def _in_forward(found: Cause, value: Value) -> Cause:
    assert value.summary
    operands = [source.summary for source in value.sources if source.summary]
    first = operands[0] if operands else None
    if value.kind == "div" and value.summary.nans and first and first.zero and _is_of_labels(value):
        return found.plus("nonfinite.all-ignored")
    if value.hazard:
        return found.plus("nonfinite.hazard", hazard=value.hazard)
    if value.kind in ops.PLACEHOLDERS:
        return found.plus("nonfinite.placeholder")
    if value.op == "ctc_loss" and first and not first.nans:
        return found.plus("nonfinite.no-alignment")
    if any(not operand.finite for operand in operands):
        weighs = "softmax" in value.op or "attention" in value.op
        return found.plus("nonfinite.masked-row" if weighs else "nonfinite.mask")
    if first and first.size == 0:
        return found.plus("nonfinite.empty")
    if first and value.kind in ops.SPREADS and first.size == value.summary.size:
        return found.plus("nonfinite.one-element", shape=value.sources[0].shape)
    if value.summary.nans and value.op in ("cross_entropy", "nll_loss"):
        return found.plus("nonfinite.all-ignored")
    if value.summary.infs and (largest := _largest(operands)):
        return found.plus("nonfinite.overflow", largest=largest)
    return found


def _is_of_labels(quotient: Value) -> bool:
    """A loss that is summed, and then divided by a count."""
    summed = reach(quotient.sources[:1], lambda v: v.sources[:1] if v.kind in ops.SUMS else ())
    return any(each.op in ("cross_entropy", "nll_loss") for each in summed)


def _largest(operands: list[TensorSummary]) -> float:
    ends = [abs(end) for operand in operands for end in (operand.low, operand.high)]
    return max(filter(math.isfinite, ends), default=0.0)


def _in_backward(found: Cause, value: Value, node: Node) -> Cause:
    damage = next((summary for summary in node.outgoing if summary and not summary.finite), None)
    found = found.plus("nonfinite.backward", summary=damage or "NaN or Inf")
    if value.hazard:
        return found.plus("nonfinite.hazard", hazard=value.hazard)
    if any(source.summary and source.summary.nans for source in value.sources):
        return found.plus("nonfinite.nan-operand")
    if any(_bad(source) for source in value.sources):
        return found.plus("nonfinite.inf-operand")
    if value.kind in ops.NORMS and value.summary and value.summary.zeros:
        return found.plus("nonfinite.no-slope", result=value.summary)
    if value.kind in ops.SPECTRA:
        return found.plus("nonfinite.spectrum")
    if node.incoming and (largest := _largest([node.incoming])):
        return found.plus("nonfinite.large-gradient", largest=largest)
    return found
