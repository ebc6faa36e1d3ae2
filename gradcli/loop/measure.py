"""The facts of one backward pass in a loop that someone else runs."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gradcli.facts import ops
from gradcli.facts.events import Backward
from gradcli.facts.trace import Trace, Value, differentiated, reach
from gradcli.loop.call import BackwardCall
from gradcli.loop.changes import stamp
from gradcli.loop.registry import Registry, TrackedParam
from gradcli.loop.taken_gradients import TakenGradients
from gradcli.report.model import GradStats
from gradcli.runtime import callsites, private
from gradcli.runtime.contents import readable
from gradcli.runtime.stats import unscaled

SAME_NUMBERS = ops.KEEPS_NUMBERS | ops.ALIASES
REMEMBERED = 3  # backward passes: a GAN's generator runs two before its own


@dataclass
class PreparedPass:
    """The parameters of a backward pass that is about to run, with their gradients' stamps."""

    members: list[TrackedParam]
    leaves: list[Tensor] = field(default_factory=list)
    stamps: dict[int, tuple[int, int] | None] = field(default_factory=dict)  # of each `.grad`
    traced: bool = False


class _Stretch(NamedTuple):
    """What was traced between two backward passes."""

    start: int
    values: list[Value]
    escapes: list[Value]


class Measurer:
    """Turns a backward pass into a `Backward` event, with its trace if it has one."""

    def __init__(self, registry: Registry) -> None:
        self.registry, self.recorder = registry, registry.recorder
        self.compiled = False
        self.taken = TakenGradients(self.recorder.tracer)
        self._stretches: deque[_Stretch] = deque()

    def note_compiled_code(self) -> None:
        self.compiled = True

    def leaves(self, roots: list[Tensor]) -> list[Tensor]:
        """The tensors that backward can reach; with no graph, the bare ones in the trace."""
        known = self.recorder.tracer.known
        if not any(root.requires_grad for root in roots):
            return [t for t, v in known.items() if v.leaf and v.requires_grad and not v.parameter]
        pending = [node for root in roots if (node := root.grad_fn)]
        seen, leaves = set(pending), []
        while pending:
            for child in private.children(pending.pop()):
                if child is not None and child not in seen:
                    seen.add(child)
                    pending.append(child)
                    leaves += [child.variable] if hasattr(child, "variable") else []
        if self.recorder.functions.used:  # a checkpoint's part of the graph is yet to be built
            received_grad = differentiated(filter(None, map(known.get, roots)))
            leaves += [
                tensor for tensor, value in known.items() if value.leaf and value in received_grad
            ]
        return leaves

    def before(self, roots: list[Tensor], traced: bool) -> PreparedPass:
        members = self.registry.take(leaves := self.leaves(roots))
        held = [member.tensor for member in members if member.tensor.is_leaf]
        return PreparedPass(
            members, leaves, {id(tensor): stamp(tensor.grad) for tensor in held}, traced
        )

    def after(
        self, before: PreparedPass, call: BackwardCall, kept: bool, nonfinite_loss: float | None
    ) -> Backward:
        """`nonfinite_loss` is that of an earlier pass of the step, which was not read then."""
        members = [member for member in before.members if member.tensor.is_leaf]
        grads = call.returned or {id(member.tensor): member.tensor.grad for member in members}
        fresh = {
            key: grad
            for key, grad in grads.items()
            if grad is not None and call.has_graph and before.stamps.get(key) != stamp(grad)
        }
        grad_outputs: list[float] = []
        for seed in call.grad_outputs[:1]:
            if seed.numel() == 1 and readable(seed) and not seed.is_complex():
                self.recorder.tracer.readings.add(seed.detach().view(()), grad_outputs.extend)
        loss, factor, stats = self.recorder.read(call.roots, fresh, call.loss_scale)
        loss = nonfinite_loss or (loss and loss / (factor or 1.0))

        rows, parameters, taken = {}, [], self.taken
        taken.stop()
        for member in members:
            grad = stats.get(id(member.tensor))
            if grad is None and not call.error and member.param in taken.stats:
                grad = unscaled(taken.stats[member.param], factor)
                member.param.is_taken = taken.any_taken = True
            parameter = self.recorder.parameter(member.entry, grad, member.unsharded_param)
            if grad and member.param.is_taken:
                parameter.row.shape = grad.shape  # a partitioned weight is empty between its uses
                if not taken.figures_are_exact:
                    parameter.row.grad, taken.any_unmeasured = GradStats(grad.shape), True
            if member.entry.whole_shape is not None:  # forward reads a view of the flat parameter
                parameter.hidden = True
                if not member.tensor.numel() and member.tensor.requires_grad:
                    parameter.row.status, parameter.row.grad = "ok", GradStats([0], 0.0)
            parameter.hidden |= self.compiled or not before.traced
            parameter.value = parameter.value if before.traced else None
            rows[member.param] = parameter.row
            if not member.is_unregistered or parameter.row.status == "non-finite":
                parameters.append(parameter)

        trace = self.recorder.trace(call.roots, loss, parameters)
        trace.training = any(member.param.training for member in members)
        trace.has_graph = call.has_graph
        trace.switched_off = None if torch.is_grad_enabled() else self.recorder.tracer.switched_off
        if call.error and call.has_graph:
            trace.failure = self.recorder.failure(call.error)
        if before.traced:
            self._widen(trace)
            unregistered = (
                self.recorder.unregistered_tensor(each.entry)
                for each in before.members
                if each.is_unregistered
            )
            trace.unregistered = list(filter(None, unregistered))
        else:
            trace.values, trace.nodes, trace.watched = [], [], []
        # FSDP holds gradients back while it accumulates.
        in_graph = set(map(id, before.leaves))
        unasked = [
            m.param
            for m in members
            if call.returned is not None or id(m.unsharded_param) in in_graph
        ]
        return Backward(
            trace,
            rows,
            callsites.loop_call(),
            scale=factor if call.scaler else None,
            has_own_scale=call.has_own_scale,
            is_auxiliary=call.is_auxiliary,
            kept=kept and bool(call.roots) and call.returned is None,
            unasked=unasked,
            seed=next(iter(grad_outputs), None) if call.grad_outputs else 1.0,
            self_seeded=any(map(self._seeds_itself, call.roots, call.grad_outputs)),
            compiled=self.compiled,
        )

    def forget_traces(self) -> None:
        """What was traced before an untraced pass has no part in any later one."""
        self._stretches.clear()

    def _seeds_itself(self, root: Tensor, seed: Tensor) -> bool:
        """Not a vector of residuals, for which that gives the gradient of its squared norm."""
        value, given = map(self.recorder.tracer.known.get, (root, seed))
        copies = reach(
            filter(None, [given]), lambda v: v.sources[:1] if v.kind in SAME_NUMBERS else ()
        )
        is_loss = root.numel() == 1 or bool(value and value.kind in ops.LOSSES)
        return is_loss and (seed is root or value in copies)

    def _widen(self, trace: Trace) -> None:
        """Take in the earlier forward passes that this backward belongs to; not the set-up."""
        stretches, values = self._stretches, trace.values
        if not stretches:
            values = values[next((i for i, value in enumerate(values) if value.in_call), 0) :]
            trace.start = trace.since = values[0].time if values else trace.start
        stretches.append(_Stretch(trace.start, values, trace.escapes))
        computed = (v.time for v in differentiated(trace.roots) if v.requires_grad and not v.leaf)
        earliest = min(
            (time for time in computed if time >= stretches[0].start), default=trace.start
        )
        trace.start = max(each.start for each in stretches if each.start <= earliest)
        while len(stretches) > REMEMBERED and stretches[0].start < trace.start:
            stretches.popleft()
        trace.values = [value for each in stretches for value in each.values]
        trace.escapes = [value for each in stretches for value in each.escapes]
        trace.forward_end = self.recorder.tracer.time
        if trace.watched:  # validation binds the same variables, with no loss for them to reach
            feeding = reach(trace.roots, lambda v: v.sources if v.time >= trace.since else ())
            trace.watched = [
                row for row in trace.watched if row.value.requires_grad or row.value in feeding
            ]
