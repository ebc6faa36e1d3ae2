"""The facts of one backward pass in a loop that someone else runs."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcli.diagnose.passes.flow import reach
from gradcli.facts.trace import Parameter, Trace, Value
from gradcli.loop.intercept import BackwardCall
from gradcli.loop.registry import Member, Registry, held_by
from gradcli.report.model import GradStats, ParameterRow
from gradcli.runtime import private
from gradcli.runtime.identity import IdentityMap
from gradcli.runtime.stats import all_finite, measure

REMEMBERED = 3  # forward passes: a GAN's generator runs one backward before its own


@dataclass
class Audit:
    members: list[Member]
    traced: bool
    in_graph: set[int] = field(default_factory=set)
    stamps: dict[int, tuple[int, int]] = field(default_factory=dict)  # of each `.grad` before
    rows: list[ParameterRow] = field(default_factory=list)  # after


def _stamp(grad: Tensor) -> tuple[int, int]:
    return id(grad), private.version(grad)


class Auditor:
    def __init__(self, registry: Registry) -> None:
        self.registry, self.recorder = registry, registry.recorder
        self.compiled = False
        self.news = False  # a glance has met a parameter that is new, or newly trains
        self.first_compiled_call: tuple[nn.Module, Any] | None = None
        self.early: dict[int, GradStats] = {}  # gradients that were used up during backward
        self._windows: deque[list[Value]] = deque(maxlen=REMEMBERED)
        self._points: IdentityMap[Tensor, bool] = IdentityMap()

    def differentiated_at(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._points[tensor] = True

    def compiled_call(self, model: Any, args: Any, kwargs: Any) -> None:
        """Keep what it takes to run a compiled model again, eagerly, once the script is over."""
        self.compiled = True
        module = getattr(model, "__self__", model)
        if (
            not self.first_compiled_call
            and isinstance(module, nn.Module)
            and torch.is_grad_enabled()
        ):
            copies = private.map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
            self.first_compiled_call = module, copies

    def leaves(self, roots: list[Tensor]) -> list[Tensor]:
        """The tensors that backward can reach; with no graph, the bare ones in the trace."""
        if not any(root.requires_grad for root in roots):
            known = self.recorder.tracer.known.items()
            return [t for t, value in known if value.leaf and value.live and not value.parameter]
        pending = [node for root in roots if (node := root.grad_fn)]
        seen, leaves = set(pending), []
        while pending:
            for child, _ in pending.pop().next_functions:
                if child is not None and child not in seen:
                    seen.add(child)
                    pending.append(child)
                    leaves += [child.variable] if hasattr(child, "variable") else []
        return leaves

    def glance(self, call: BackwardCall) -> bool:
        """Whether the loss and the gradients are finite: all that an ordinary step pays for."""
        if self.registry.outdated:
            self.news = True
            self.registry.take(self.leaves(call.roots))
        grads = [grad for grad in (call.returned or {}).values() if grad is not None]
        for tensor, career in self.registry.careers.items() if call.returned is None else ():
            if tensor.is_leaf and (grad := tensor.grad) is not None:
                if not career.reached:
                    career.reached = self.news = True
                grads.append(grad)
        if self.early and any(stats.status == "non-finite" for stats in self.early.values()):
            return False
        return all_finite(grads + [root.detach() for root in call.roots])

    def before(self, leaves: list[Tensor], traced: bool) -> Audit:
        members = self.registry.take(leaves)
        held = [member.tensor for member in members if member.tensor.is_leaf]
        stamps = {id(tensor): _stamp(tensor.grad) for tensor in held if tensor.grad is not None}
        return Audit(members, traced, set(map(id, leaves)), stamps)

    def after(self, audit: Audit, call: BackwardCall, updated: set[str]) -> Trace:
        """`updated` names the parameters whose optimizer is done for this step."""
        strays = [member.entry for member in audit.members if member.stray]
        audit.members = [member for member in audit.members if member.tensor.is_leaf]
        grads = call.returned or {id(m.tensor): m.tensor.grad for m in audit.members}
        fresh = {
            key: grad
            for key, grad in grads.items()
            if grad is not None and call.has_graph and audit.stamps.get(key) != _stamp(grad)
        }
        measured = measure(list(fresh.values()), self.recorder.watcher.values, call.scale)
        stats = self.early | dict(zip(fresh, measured))

        parameters = []
        for member in audit.members:
            parameter = self._parameter(audit, member, stats.get(id(member.tensor)))
            career, status = member.career, parameter.row.status
            needed = not career.reached or member.must_arrive or not call.has_graph
            excused = career.name in updated or not needed or call.returned is not None
            if status != "non-finite" and (career.data or (status == "none" and excused)):
                # The diagnosis should know it as a parameter, and find nothing to explain.
                parameter.row = replace(parameter.row, status="ok", grad=None)
            if not member.stray or status == "non-finite":
                parameters.append(parameter)

        facts = self.recorder.facts(call.roots, call.loss, parameters)
        facts.training = any(member.career.training for member in audit.members)
        if call.error and call.has_graph:
            facts.failure = self.recorder.failure(call.error)
        if audit.traced:
            self._widen(facts)
            facts.strays = list(filter(None, map(self.recorder.stray, strays)))
            with self.recorder.mode_off():
                facts.disagreements = self.recorder.disagreements()
        else:
            facts.values, facts.nodes, facts.watched = [], [], []
        return facts

    def assigned_by_hand(
        self, optimizer: Optimizer, rows: dict[str, ParameterRow]
    ) -> dict[str, ParameterRow]:
        """Rows for gradients that no backward made, as when they are copied from another model."""
        found = {}
        for tensor in held_by(optimizer):
            career = self.registry.careers.get(tensor)
            row = rows.get(career.name) if career else None
            if career and row and row.grad is None and tensor.grad is not None:
                (grad,) = measure([tensor.grad], self.recorder.watcher.values)
                if grad.status != "zero":  # which `zero_grad` may have left
                    career.reached = True
                    found[row.name] = replace(row, grad=grad, status=grad.status)
        return found

    def _parameter(self, audit: Audit, member: Member, grad: GradStats | None) -> Parameter:
        career = member.career
        parameter = self.recorder.parameter(member.entry, grad, member.twin)
        audit.rows.append(parameter.row)
        # FSDP holds gradients back while it accumulates.
        career.reached |= grad is not None or id(member.twin) in audit.in_graph
        career.data |= career.model is None and self._is_data(member, parameter)
        parameter.hidden |= self.compiled or not audit.traced
        parameter.value = parameter.value if audit.traced else None
        return parameter

    def _is_data(self, member: Member, parameter: Parameter) -> bool:
        """A bare tensor that requires a gradient may be an input, as in a physics loss."""
        if member.career.optimizers or isinstance(member.tensor, nn.Parameter):
            return False
        values = self.recorder.tracer.values
        fed = (value for value in values if value.sources[:1] == (parameter.value,))
        return bool(self._points.get(member.tensor)) or any(value.in_a_model for value in fed)

    def _widen(self, facts: Trace) -> None:
        """Take in the forward passes before this one, and leave out the script's set-up."""
        values = facts.values
        if not self._windows:
            values = values[next((i for i, v in enumerate(values) if v.in_a_model), 0) :]
            facts.start = values[0].time if values else facts.start
        self._windows.append(values)
        facts.values = [value for window in self._windows for value in window]
        facts.forward_end = self.recorder.tracer.time
        if facts.watched:  # validation binds the same variables, with no loss for them to reach
            feeding = reach(facts.roots, lambda v: v.sources if v.time >= facts.start else ())
            facts.watched = [row for row in facts.watched if row.value.live or row.value in feeding]
